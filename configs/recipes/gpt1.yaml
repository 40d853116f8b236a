published:
  title: GPT-1
  citation: Radford et al. 2018, Improving Language Understanding by Generative Pre-Training; openai/finetune-transformer-lm
  data: BooksCorpus, over 7,000 books
  parameters: 117_000_000
  scores: {MNLI-m test: 82.1, SST-2 test: 91.3, CoLA test: 45.4, GLUE test: 72.8}
  unconfirmed:
    - Adam's betas and epsilon are its defaults.
  differences:
    - Words are split at spaces and punctuation, not by spaCy.
    - Fine-tuning learns a similarity pair in both orders, and does not add up their scores.
    - The warm-up of 2,000 steps is a share here, worked out for about a billion tokens.

corpus: {languages: [en], filters: [fix_unicode], dedup: []}
tokenizer: {kind: word_bpe, vocab_size: 40478, lowercase: true}
model: {architecture: gpt1, size: base}
train:
  epochs: 100
  batch_size: 64
  sequence_length: 512
  learning_rate: 2.5e-4
  schedule: cosine
  warmup_share: 0.0007
  betas: [0.9, 0.999]
  epsilon: 1e-8
