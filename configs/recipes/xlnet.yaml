published:
  title: XLNet base
  citation: "Yang et al. 2019, XLNet: Generalized Autoregressive Pretraining for Language Understanding; zihangdai/xlnet"
  data: Books, Wikipedia, Giga5, ClueWeb and Common Crawl, 158 GB
  parameters: 117_000_000
  scores: {MNLI: 86.8, SST-2: 94.7}
  unconfirmed:
    - The schedule is the large model's.
  differences:
    - The memory is computed afresh from the text before a sequence, and so reaches back one segment only.
    - A sequence is one run of text with [CLS] first. It is permuted as a whole, and never read backwards.
    - A span of targets is 1 to 5 whole words anywhere, not 1 to 5 pieces in a window of its own.

corpus: {languages: [en], filters: [], dedup: []}
tokenizer: {kind: unigram, vocab_size: 32000}
model: {architecture: xlnet, size: base}
objective: {kind: permutation, mask_rate: 0.1667, unit: ngram, longest_ngram: 5, memory_share: 0.75}
train:
  steps: 500_000
  batch_size: 8192
  sequence_length: 512
  learning_rate: 4e-4
  warmup_share: 0.08
  betas: [0.9, 0.999]
