published:
  title: AraBERT v0.1
  citation: "Antoun et al. 2020, AraBERT: Transformer-based Model for Arabic Language Understanding; aub-mind/arabert"
  data: Arabic news, 23 GB
  parameters: 136_000_000
  scores: {HARD (v1): 96.1, ASTD (v1): 92.6, AJGT (v1): 93.8, LABR (v1): 86.7}
  unconfirmed:
    - The optimiser and the schedule.
    - The masking and NSP are from a survey.
  differences:
    - Words are not split by Farasa, so this is v0.1. The scores are those of v1, which splits them.
    - All 64,000 pieces are learnt. The authors are reported to have learnt 60,000 and left the rest unused.

corpus: {languages: [ar], filters: [normalize_arabic], dedup: []}
tokenizer: {kind: unigram_wordpiece, vocab_size: 64000}
model: {architecture: bert, size: base}
objective: {masking: static, unit: word, sentence_task: nsp, input_format: segment_pair}
train:
  steps: 1_200_000
  batch_size: 512
  sequence_length: 512
  phases: [{share: 0.75, length_share: 0.25}, {share: 0.25, batch_share: 0.25}]  # 512 × 128, then 128 × 512
  learning_rate: 1e-4
  warmup_share: 0.01
  betas: [0.9, 0.999]
