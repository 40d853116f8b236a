published:
  title: ModernBERT base
  citation: "Warner et al. 2024, Smarter, Better, Faster, Longer; AnswerDotAI/ModernBERT"
  data: 2 trillion tokens of English web text, code and papers
  parameters: 149_000_000
  scores: {GLUE: 88.4}
  unconfirmed:
    - The score, the masking rate and the schedule's form. The architecture is checked against transformers.
  differences:
    - The budget, batch and rate are for the 50 billion tokens that a smaller language can afford, and are untested at that size.
    - Web pages are cleaned as FineWeb is, other text loses only junk and copies, and SentencePiece makes the vocabulary.
    - The optimiser is AdamW, not StableAdamW.
    - There is no last phase at 8,192 tokens, and packed documents see each other.

corpus: {filters: [auto], dedup: [exact, minhash]}
tokenizer: {kind: unigram, vocab_size: 50368}
model: {architecture: modernbert, size: base}
objective: {masking: dynamic, unit: subword, mask_rate: 0.3, sentence_task: none, input_format: packed}
train:
  tokens: 50_000_000_000
  batch_size: 1024
  sequence_length: 1024
  learning_rate: 5e-4
  schedule: wsd  # A finished run with a larger budget goes on from before the cool-down.
  warmup_share: 0.03
  decay_share: 0.2
  betas: [0.9, 0.98]
