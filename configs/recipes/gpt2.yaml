published:
  title: GPT-2, the smallest
  citation: Radford et al. 2019, Language Models are Unsupervised Multitask Learners; openai/gpt-2
  data: WebText, 40 GB of pages that Reddit users linked to and gave at least 3 karma
  parameters: 124_000_000
  scores: {LAMBADA perplexity (1.5b): 8.63, WikiText-103 perplexity (1.5b): 17.48, CoQA F1 (1.5b): 55}
  unconfirmed:
    - The paper gives no optimiser, rate or number of steps. These are GPT-3's for the same size.
    - How copies were removed.
  differences:
    - Text is extracted by trafilatura, not by Dragnet and Newspaper.
    - Wikipedia stays in, where the authors removed it. Add url_blocklist to corpus.filters to do so.

# A `crawl` source with scored links makes a WebText of your own.
corpus:
  languages: [en]
  filters: []  # [{url_blocklist: {lists: FILE}}] leaves out the sites in FILE
  dedup: [exact, minhash]
tokenizer: {kind: byte_bpe, vocab_size: 50257}
model: {architecture: gpt2, size: base}  # also medium, large and 1.5b
train:
  tokens: 300_000_000_000
  batch_size: 512
  sequence_length: 1024
  learning_rate: 6e-4
  schedule: cosine
  warmup_share: 0.00125
  final_rate_share: 0.1
  betas: [0.9, 0.95]
  epsilon: 1e-8
  weight_decay: 0.1
