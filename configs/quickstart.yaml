# A tiny ModernBERT, from nothing to an export in a few minutes on two CPUs, with no network and no data of yours.
name: quickstart

corpus:
  sources:
    - docstrings: true          # the long docstrings of the installed libraries
  languages: [en]
  filters: [gopher_repetition]  # the other web filters would take code examples for boilerplate
  dedup: [exact, minhash]

tokenizer:
  vocab_size: 4000
  sample_bytes: 2_000_000

model:
  architecture: modernbert
  size: tiny

train:
  steps: 400
  batch_size: 32
  sequence_length: 64
  learning_rate: 3e-3
  workers: 2
  zero_stage: 2

checkpoint:
  every_steps: 100
