published:
  title: BERTje
  citation: "de Vries et al. 2019, BERTje: A Dutch BERT Model; wietsedv/bertje"
  data: Dutch books, news, SoNaR-500 and Wikipedia, 2.4 billion tokens
  parameters: 109_000_000
  scores: {CoNLL-2002 F1: 90.24, LassySmall POS: 96.48, DBRD: 93.0}
  unconfirmed:
    - Whole words are masked, as the paper is reported to say. The authors' script has that off; objective.unit=subword follows it.
  differences:
    - A full 15% of the tokens are predicted. The authors cap them at 20 in a sequence.
    - A swapped pair has label 1 as in ALBERT, and 0 in the authors' script.

corpus: {languages: [nl], filters: [], dedup: []}
tokenizer: {kind: unigram_wordpiece, vocab_size: 30000}
model: {architecture: bert, size: base}
objective: {masking: static, copies: 10, unit: word, sentence_task: sop, input_format: segment_pair}
train:
  steps: 1_000_000
  batch_size: 256
  sequence_length: 512
  learning_rate: 1e-4
  warmup_share: 0.01
  betas: [0.9, 0.999]
