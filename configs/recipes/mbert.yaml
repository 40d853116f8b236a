published:
  title: Multilingual BERT, cased
  citation: Devlin et al. 2019; google-research/bert, multilingual.md
  data: The Wikipedias of 104 languages
  parameters: 178_000_000
  scores: {XNLI en: 81.9, XNLI zh: 76.6, XNLI es: 77.8, XNLI de: 75.9, XNLI ar: 70.7, XNLI ur: 61.6}
  unconfirmed:
    - The authors give no schedule, so it is BERT's.
  differences:
    - The README says 110K pieces. The size here is that of the released model.

corpus: {languages: [], filters: [], dedup: []}
tokenizer: {kind: wordpiece, vocab_size: 119547, split_cjk: true, language_exponent: 0.7}
model: {architecture: bert, size: base}
objective: {masking: static, unit: subword, sentence_task: nsp, input_format: segment_pair}
train:
  steps: 1_000_000
  batch_size: 256
  sequence_length: 512
  phases: [{share: 0.9, length_share: 0.25}, {share: 0.1}]
  language_exponent: 0.7
  learning_rate: 1e-4
  warmup_share: 0.01
  betas: [0.9, 0.999]
