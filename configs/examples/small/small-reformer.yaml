# The recipe reformer, small enough for a few minutes on two CPUs.
extends: reformer
corpus:
  sources: [{path: ../../../../shared/data/corpus/en-news-abc.jsonl.gz, max_bytes: 2MB}]
model: {size: tiny}
train: {steps: 100, batch_size: 4, sequence_length: 512}
evaluate:
  tasks:
    lambada: {kind: perplexity, test: ../../../../shared/data/tasks/lambada/lambada_test.jsonl.gz, limit: 100}
