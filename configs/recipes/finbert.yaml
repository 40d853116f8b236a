published:
  title: FinBERT, cased
  citation: "Virtanen et al. 2019, Multilingual is not enough: BERT for Finnish; TurkuNLP/FinBERT"
  data: Finnish news, forum discussion and crawl, 3.3 billion tokens
  parameters: 124_000_000
  scores: {FiNER F1: 92.40, TDT POS: 98.23}
  unconfirmed:
    - That the pieces were learnt with SentencePiece's BPE.
    - Whole-word masking is from a survey. NSP follows from the use of BERT's script, though that survey lists none.
  differences:
    - There is no classifier against generated text.

corpus: {languages: [fi], filters: [finbert], dedup: []}
tokenizer: {kind: bpe_wordpiece, vocab_size: 50000}
model: {architecture: bert, size: base}
objective: {masking: static, unit: word, sentence_task: nsp, input_format: segment_pair}
train:
  steps: 1_000_000
  batch_size: 1120
  sequence_length: 512
  phases: [{share: 0.9, length_share: 0.25}, {share: 0.1, batch_share: 0.1429}]  # 1,120 × 128, then 160 × 512
  learning_rate: 1e-4
  warmup_share: 0.01
  betas: [0.9, 0.999]
