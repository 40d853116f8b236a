# Our advice for an encoder from scratch. Give it corpus.sources, and train.tokens or train.steps.
# `plan` shows what each `auto` stands for, and docs/efficiency.md what each choice gains.
corpus: {filters: [auto], dedup: [exact, minhash]}
tokenizer: {kind: unigram, vocab_size: auto}
model:
  architecture: modernbert
  size: auto
  config: {initializer_range: auto, local_attention: auto}
objective: {unit: word, mask_rate: 0.3}
train:
  batch_size: auto
  sequence_length: auto
  optimizer: muon
  learning_rate: auto
  weight_decay: auto
  schedule: wsd
  warmup_share: 0.03
  decay_share: 0.5
