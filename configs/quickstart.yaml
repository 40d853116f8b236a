# A tiny ModernBERT, from nothing to an export in a few minutes on two CPUs, with no network and no data of yours.
extends: encoder
name: quickstart

corpus:
  sources:                                         # State of the Union addresses, which come with the package
    - {path: "demo://pages.warc", name: pages}     # as a crawl, with menus, copies and junk
    - {path: "demo://speeches.jsonl", name: text}  # as clean text
  languages: [en]

tokenizer:
  vocab_size: 4000
  sample_bytes: 2_000_000

model:
  size: tiny

train:
  steps: 400
  batch_size: 64
  sequence_length: 32
  workers: 2
  zero_stage: 2

checkpoint:
  every_steps: 100
