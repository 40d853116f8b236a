# The recipe t5, small enough for a few minutes on two CPUs.
extends: t5
corpus:
  sources: [{path: ../../../../shared/data/corpus/en-news-abc.jsonl.gz, max_bytes: 2MB}]
tokenizer: {vocab_size: 4000}
model: {size: tiny}
train: {steps: 200, batch_size: 16, sequence_length: 64, warmup_share: 0.1}
evaluate:
  tasks:
    sentiment:
      kind: classification
      train: ../../../../shared/data/tasks/sst2/train.tsv.gz
      test: ../../../../shared/data/tasks/sst2/dev.tsv.gz
      train_limit: 2000
