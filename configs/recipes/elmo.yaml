# Its tasks need `frozen: true`, which learns a mix of its layers and leaves the model as it is.
published:
  title: ELMo
  citation: Peters et al. 2018, Deep contextualized word representations; allenai/bilm-tf
  data: The One Billion Word Benchmark
  parameters: 93_600_000
  scores: {MNLI-m test: 76.4, SST-2 test: 90.4, CoNLL-2003 test F1: 92.2}
  unconfirmed:
    - The number of parameters.
  differences:
    - It predicts among the whole words of 100,000 pieces with a full softmax, not among 793,471 with a sampled one.
    - The optimiser is AdamW at a rate of our choice, not Adagrad, and the cells are not clipped.
    - A sequence is 128 pieces read from a fresh state, where ELMo carries its state through steps of 20 words.

corpus: {languages: [en], filters: [], dedup: []}
tokenizer: {kind: wordpiece, vocab_size: 100_000}
model: {architecture: elmo, size: base}
train:
  epochs: 10
  batch_size: 64
  sequence_length: 128
  learning_rate: 1e-3
  warmup_share: 0.001
  weight_decay: 0
  max_grad_norm: 10
