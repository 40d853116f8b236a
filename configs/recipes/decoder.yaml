# Our advice for a decoder from scratch. Give it corpus.sources, and train.tokens or train.steps.
# `plan` shows what each `auto` stands for, and docs/efficiency.md what the recipe gains.
corpus: {filters: [auto], dedup: [exact, minhash]}
tokenizer: {kind: unigram, vocab_size: auto}
model:
  architecture: llama
  size: auto
  config: {tie_word_embeddings: true}
train:
  batch_size: auto
  sequence_length: auto
  optimizer: muon
  learning_rate: auto
  schedule: wsd
  warmup_share: 0.03
  decay_share: 0.5
