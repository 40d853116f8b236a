published:
  title: AlBERTo
  citation: "Polignano et al. 2019, AlBERTo: Italian BERT Language Understanding Model for NLP Challenging Tasks Based on Tweets; marcopoli/AlBERTo-it"
  data: 200 million Italian tweets from TWITA
  parameters: 184_000_000
  scores: {Tweet sentiment: 87.5}
  unconfirmed:
    - NSP follows from the use of BERT's scripts. A survey lists none, and is the source of the score.
  differences:
    - Hashtags are split at capitals, digits and underscores, and not with Ekphrasis's word list.
    - A tweet of one sentence is cut between words to make a pair.

# Tweets are too short to be sure of their language, so bring Italian ones.
corpus: {languages: [], filters: [normalize_tweets], dedup: []}
tokenizer: {kind: unigram_wordpiece, vocab_size: 128000, lowercase: true}
model: {architecture: bert, size: base}  # It is a BERT, whatever its name.
objective: {masking: static, copies: 5, unit: subword, sentence_task: nsp, input_format: segment_pair}
train:
  steps: 1_000_000
  batch_size: 128
  sequence_length: 128
  learning_rate: 2e-5
  warmup_share: 0.00001  # 10 steps
  betas: [0.9, 0.999]
