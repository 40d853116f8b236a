published:
  title: GPT-3 125M
  citation: Brown et al. 2020, Language Models are Few-Shot Learners; openai/gpt-3
  data: Filtered Common Crawl (weight 60), WebText2 (22), two sets of books (8 each) and Wikipedia (3)
  parameters: 125_000_000
  scores: {TriviaQA few-shot (175b): 71.2, CoQA few-shot F1 (175b): 85.0}
  unconfirmed:
    - The optimiser, the schedule and the batch ramp.
    - That packed documents see each other, and the details of the deduplication.
  differences:
    - The model is transformers' GPT-Neo, with a band of 256 tokens. It does not scale attention scores.
    - The rate reaches its floor at the end, not after 260 billion tokens.
    - No quality classifier runs, since it needs text that you know to be good. Give your crawl the filter quality_classifier.
    - Set corpus.decontaminate to cut your benchmarks out of the text, as the authors did.

corpus:
  languages: [en]
  filters: []  # [{quality_classifier: {trusted: FILES}}] on the crawl is the paper's filter
  dedup: [exact, minhash]
tokenizer: {kind: byte_bpe, vocab_size: 50257}
# The paper changes the batch and the rate with the size:
#   size           350m  760m    2.7b    6.7b    175b
#   batch_size     256   256     512     1024    1536
#   learning_rate  3e-4  2.5e-4  1.6e-4  1.2e-4  6e-5
model: {architecture: gpt3, size: 125m}
train:
  tokens: 300_000_000_000
  batch_size: 256
  sequence_length: 2048
  batch_ramp: {start_share: 0.0625, share: 0.026}  # from 32K tokens, over the first 4 billion
  learning_rate: 6e-4
  schedule: cosine
  warmup_share: 0.0067  # the first 375 million tokens
  final_rate_share: 0.1
  betas: [0.9, 0.95]
  epsilon: 1e-8
  weight_decay: 0.1
