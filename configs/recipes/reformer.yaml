published:
  title: Reformer with 12 layers
  citation: "Kitaev et al. 2020, Reformer: The Efficient Transformer; google/trax"
  data: enwik8, as bytes
  scores: {enwik8 bits per byte: 1.19}
  unconfirmed:
    - The paper gives no learning rate.
  differences:
    - Local and hashed attention take turns, as in transformers, and a sequence is hashed once.
    - Positions are learnt one by one, not as two axes, so that any length works.
    - Beside the 256 bytes, the vocabulary has the special tokens and a few merges.

corpus: {languages: [en], filters: [], dedup: []}
tokenizer: {kind: byte_bpe, vocab_size: 320}
model: {architecture: reformer, size: base}
train:
  steps: 20_000
  batch_size: 8
  sequence_length: 65_536
  micro_batch_size: 1
  optimizer: adafactor
  learning_rate: 0.01
  schedule: inverse_sqrt
  warmup_share: 0.1
  weight_decay: 0
