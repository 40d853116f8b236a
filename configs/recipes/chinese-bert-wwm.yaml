published:
  title: Chinese BERT-wwm
  citation: Cui et al. 2019, Pre-Training with Whole Word Masking for Chinese BERT; ymcui/Chinese-BERT-wwm
  data: Chinese Wikipedia, 0.4 billion tokens
  parameters: 102_000_000
  scores: {XNLI: 79.0, CMRC 2018 F1: 85.6}
  unconfirmed:
    - The learning rate and the warm-up.
  differences:
    - Words are found by jieba, not by LTP.

corpus: {languages: [zh], filters: [], dedup: []}
model: {pretrained: google-bert/bert-base-chinese}
tokens: {word_segmenter: jieba}
objective: {kind: mlm, masking: static, unit: word, sentence_task: nsp, input_format: segment_pair}
train:
  steps: 200_000
  batch_size: 2560
  sequence_length: 512
  phases: [{share: 0.5, length_share: 0.25}, {share: 0.5, batch_share: 0.15}]  # 2,560 × 128, then 384 × 512
  optimizer: lamb
  learning_rate: 1e-4
  warmup_share: 0.1
  betas: [0.9, 0.999]
