# KagNet on a tiny encoder with no pretraining, so that what it knows comes from its graph of presidents.
extends: kagnet
corpus:  # Only for the vocabulary.
  sources: [{path: "demo://speeches.jsonl", max_bytes: 2MB}]
  filters: []
tokenizer: {kind: wordpiece, vocab_size: 4000, lowercase: true}
knowledge: {triples: "demo://presidents.tsv", epochs: 300}
model: {architecture: bert, size: tiny}
objective: {questions: "demo://party-train.jsonl"}
train: {steps: 100, batch_size: 32, micro_batch_size: 32, sequence_length: 48, learning_rate: 1e-3}
evaluate:
  tasks:
    party: {kind: multiple_choice, test: "demo://party-test.jsonl"}
