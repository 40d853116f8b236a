# A tiny ERNIE from scratch, with a graph of the years, presidents and parties that its text speaks of.
extends: ernie
corpus:
  sources: [{path: "demo://speeches.jsonl", max_bytes: 2MB}]
tokenizer: {kind: wordpiece, vocab_size: 4000, lowercase: true}
knowledge: {triples: "demo://presidents.tsv"}
model: {architecture: bert, size: tiny}
train: {steps: 200, batch_size: 16, sequence_length: 64, learning_rate: 1e-3}
evaluate:
  tasks:
    century:
      kind: classification
      train: demo://century-train.jsonl
      test: demo://century-test.jsonl
      train_limit: 2000
