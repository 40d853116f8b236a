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
  # Larger first weights and a narrow window get a model this small to use context within a hundred steps.
  config: {initializer_range: 0.08, local_attention: 4, num_attention_heads: 4}

objective:
  mask_rate: 0.25

train:
  steps: 400
  batch_size: 64
  sequence_length: 32
  learning_rate: 6e-3
  schedule: wsd
  decay_share: 0.4
  workers: 2
  zero_stage: 2

checkpoint:
  every_steps: 100
