published:
  title: BERT base, uncased
  citation: "Devlin et al. 2019, BERT: Pre-training of Deep Bidirectional Transformers for Language Understanding; google-research/bert"
  data: BooksCorpus and English Wikipedia, 16 GB
  parameters: 109_482_240
  scores: {MNLI-m: 84.4, SST-2: 92.9, SQuAD 1.1 F1: 88.5, CoNLL-2003 test F1: 92.4}
  differences:
    - Google released no vocabulary trainer, so WordPiece is learnt our way.
    - Stripping accents keeps the marks that are letters, such as Hindi's vowel signs. BERT deletes them.
    - Adam corrects its bias here, and BERT's does not.
    - A document of one sentence is cut between words, where BERT always pairs it with a random text.

corpus: {languages: [en], filters: [], dedup: []}
tokenizer: {kind: wordpiece, vocab_size: 30522, lowercase: true, strip_accents: true}
model: {architecture: bert, size: base}
objective: {masking: static, copies: 10, unit: subword, sentence_task: nsp, input_format: segment_pair}
train:
  steps: 1_000_000
  batch_size: 256
  sequence_length: 512
  phases: [{share: 0.9, length_share: 0.25}, {share: 0.1}]  # 128 tokens, then 512
  learning_rate: 1e-4
  warmup_share: 0.01
  betas: [0.9, 0.999]
