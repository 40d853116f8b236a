# KagNet on a tiny encoder with no pretraining, so that what it knows comes from ConceptNet.
extends: kagnet
corpus:  # Only for the vocabulary.
  sources: [{path: ../../../shared/data/corpus/en-news-abc.jsonl.gz, max_bytes: 2MB}]
  filters: []
tokenizer: {kind: wordpiece, vocab_size: 4000, lowercase: true}
knowledge: {triples: ../../../shared/data/tasks/conceptnet/train.txt.gz, epochs: 10}
model: {architecture: bert, size: tiny}
objective: {questions: ../../../shared/data/tasks/commonsenseqa/train_rand_split.jsonl.gz}
train: {steps: 200, batch_size: 32, micro_batch_size: 32, sequence_length: 48, learning_rate: 1e-3}
evaluate:
  tasks:
    commonsense: {kind: multiple_choice, test: ../../../shared/data/tasks/commonsenseqa/dev_rand_split.jsonl.gz}
