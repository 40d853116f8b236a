store: store
corpus: {sources: [text/]}
tokenizer: {kind: bpe, vocab_size: 330}
model:
  size: tiny
  config: {hidden_size: 4, intermediate_size: 4, num_hidden_layers: 1, max_position_embeddings: 32}
train: {steps: 2, batch_size: 4, sequence_length: 16, learning_rate: 0.01, precision: fp32, log_every: 1}
checkpoint: {every_steps: 2}
evaluate:
  tasks:
    article: {kind: classification, train: train.csv, test: test.csv}
