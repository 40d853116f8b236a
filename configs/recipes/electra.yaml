published:
  title: ELECTRA base
  citation: "Clark et al. 2020, ELECTRA: Pre-training Text Encoders as Discriminators Rather Than Generators; google-research/electra"
  data: BooksCorpus and English Wikipedia
  parameters: 110_000_000
  scores: {GLUE test (trained longer): 82.7, MNLI (trained longer): 88.8}
  unconfirmed:
    - The number of steps, and the corpus.
  differences:
    - Every sequence has two segments, where a tenth of the authors' have one.
    - The vocabulary is learnt from your corpus, where ELECTRA took BERT's.

corpus: {languages: [en], filters: [], dedup: []}
tokenizer: {kind: wordpiece, vocab_size: 30522, lowercase: true, strip_accents: true}
model: {architecture: electra, size: base}
objective:
  kind: replaced_tokens
  masking: dynamic
  masked_share: 0.85
  random_share: 0
  input_format: segment_pair
  # For small and large, set generator_share to 0.25. Large also has a mask_rate of 0.25.
train:
  steps: 766_000
  batch_size: 256
  sequence_length: 512
  learning_rate: 2e-4
  warmup_share: 0.013
  betas: [0.9, 0.999]
