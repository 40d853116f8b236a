# A base for studies that two CPUs can run in minutes. The data is in ../shared/data, beside the repository.
extends: quickstart
corpus:
  sources: [{path: ../../../shared/data/corpus/en-wikipedia-1.jsonl.gz, max_bytes: 600kB}]
  filters: []
tokenizer: {vocab_size: 2000}
tokens: {validation_share: 0.1}
objective: {mask_rate: 0.15}
train: {steps: 250, batch_size: 32, sequence_length: 64, workers: 1, zero_stage: 0, precision: fp32}
checkpoint: {every_steps: 1000}
