published:
  title: T5 base, the paper's baseline
  citation: Raffel et al. 2020, Exploring the Limits of Transfer Learning with a Unified Text-to-Text Transformer; text-to-text-transfer-transformer
  data: C4, 750 GB
  parameters: 220_000_000
  scores: {GLUE: 83.28}
  differences:
    - The rate rises linearly over the first 10,000 steps, where T5's is constant.
    - The input opens with [CLS], as our tokenizers write it.
    - The language's threshold is 0.65 of the text by CLD2, not a probability of 0.99.
    - Pages with offensive words stay, since no list of those is shipped. Give c4 a word_blocklist to drop them.

corpus:
  languages: [en]
  filters: [c4]  # [{c4: {word_blocklist: {lists: FILE}}}] also drops pages with a word from FILE
  dedup: [span]
tokenizer: {kind: unigram, vocab_size: 32100, sentinels: 100}
model: {architecture: t5, size: base}  # also small, large, 3b and 11b
objective: {kind: span_corruption, mask_rate: 0.15, mean_span: 3}
train:
  steps: 524_288
  batch_size: 128
  sequence_length: 512
  optimizer: adafactor
  learning_rate: 0.01
  schedule: inverse_sqrt
  warmup_share: 0.019
  weight_decay: 0
