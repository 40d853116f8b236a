published:
  title: ALBERT base
  citation: "Lan et al. 2020, ALBERT: A Lite BERT for Self-supervised Learning of Language Representations; google-research/albert"
  data: BooksCorpus and English Wikipedia, 16 GB
  parameters: 12_000_000
  scores: {MNLI: 81.6, SST-2: 90.3}
  differences:
    - A full 15% of the tokens are predicted. The authors' example command caps them at 20 in a sequence.
    - A document of one sentence is cut between words, where ALBERT pairs it with a random text.
    - There is no dropout, as in the authors' best runs.

corpus: {languages: [en], filters: [], dedup: []}
tokenizer: {kind: unigram, vocab_size: 30000, lowercase: true}
model: {architecture: albert, size: base}  # also large, xlarge and xxlarge
objective: {masking: static, copies: 40, unit: ngram, longest_ngram: 3, sentence_task: sop, input_format: segment_pair}
train:
  steps: 125_000
  batch_size: 4096
  sequence_length: 512
  optimizer: lamb
  learning_rate: 0.00176
  warmup_share: 0.025
  betas: [0.9, 0.999]
