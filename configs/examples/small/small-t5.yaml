# The recipe t5, small enough for a few minutes on two CPUs.
extends: t5
corpus:
  sources: [{path: "demo://speeches.jsonl", max_bytes: 2MB}]
tokenizer: {vocab_size: 4000}
model: {size: tiny}
train: {steps: 200, batch_size: 16, sequence_length: 64, warmup_share: 0.1}
evaluate:
  tasks:
    century:
      kind: classification
      train: demo://century-train.jsonl
      test: demo://century-test.jsonl
      train_limit: 2000
