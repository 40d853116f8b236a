published:
  title: FlauBERT base, cased
  citation: "Le et al. 2020, FlauBERT: Unsupervised Language Model Pre-training for French; getalp/Flaubert"
  data: French crawl, news, Wikipedia and books, 71 GB
  parameters: 138_000_000
  scores: {XNLI: 80.6}
  unconfirmed:
    - The batch size. The number of steps is our choice.
    - The authors' 50K is read as merges. The vocabulary's size follows from the number of parameters.
  differences:
    - Words are split at spaces and punctuation, not by Moses, and addresses stay in the text.
    - The large model's pre-norm and layer drop are not set.

corpus:
  languages: [fr]
  filters: [{fix_unicode: {normal_form: NFC}}]
  dedup: []
tokenizer: {kind: word_bpe, vocab_size: 68729}
model: {architecture: flaubert, size: base}  # also small and large
objective: {masking: dynamic, unit: subword, sentence_task: none, input_format: packed}
train:
  steps: 250_000
  batch_size: 8192
  sequence_length: 512
  learning_rate: 6e-4
  schedule: inverse_sqrt
  warmup_share: 0.096  # 24,000 steps
  betas: [0.9, 0.98]
