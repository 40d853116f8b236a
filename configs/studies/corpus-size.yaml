question: For the same budget, how much does more text help, and does the gain level off?
base: quickstart
vary:
  corpus.sources.*.sample: [1, 0.5, 0.25, 0.125, 0.0625]
curve: corpus_bytes
