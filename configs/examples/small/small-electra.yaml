# The recipe electra, small enough for a few minutes on two CPUs.
extends: electra
corpus:
  sources: [{path: "demo://speeches.jsonl", max_bytes: 2MB}]
tokenizer: {vocab_size: 4000}
model: {size: tiny}
train: {steps: 200, batch_size: 16, sequence_length: 64, learning_rate: 1e-3}
evaluate:
  tasks:
    century:
      kind: classification
      train: demo://century-train.jsonl
      test: demo://century-test.jsonl
      train_limit: 2000
