# The recipe reformer, small enough for a few minutes on two CPUs.
extends: reformer
corpus:
  sources: [{path: "demo://speeches.jsonl", max_bytes: 2MB}]
model: {size: tiny}
train: {steps: 100, batch_size: 4, sequence_length: 512}
evaluate:
  tasks:
    held_out: {kind: perplexity, test: "demo://held-out.jsonl", limit: 20}
