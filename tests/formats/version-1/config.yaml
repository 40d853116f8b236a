name: example
store: store
corpus: {sources: [text.jsonl], filters: []}
tokenizer: {kind: bpe, vocab_size: 300}
model:
  size: tiny
  dropout: 0
  config: {hidden_size: 4, intermediate_size: 4, num_hidden_layers: 1, max_position_embeddings: 16}
objective: {unit: word}
train: {steps: 4, batch_size: 4, sequence_length: 16, learning_rate: 0.05, precision: fp32, log_every: 1}
checkpoint: {every_steps: 2}
