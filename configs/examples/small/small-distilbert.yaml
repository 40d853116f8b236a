# Two of BERT's layers, taught by all twelve.
extends: distilbert
corpus:
  sources: [{path: "demo://speeches.jsonl", max_bytes: 2MB}]
model: {config: {n_layers: 2}}
train: {steps: 40, batch_size: 8, sequence_length: 64, learning_rate: 1e-4}
evaluate:
  tasks:
    century:
      kind: classification
      train: demo://century-train.jsonl
      test: demo://century-test.jsonl
      train_limit: 2000
