published:
  title: CamemBERT base
  citation: "Martin et al. 2020, CamemBERT: a Tasty French Language Model; fairseq"
  data: French OSCAR 2019, unshuffled, 138 GB. In the paper, 4 GB of it did as well.
  parameters: 110_000_000
  scores: {XNLI: 82.5}
  unconfirmed:
    - The optimiser, the schedule and the batch size.
    - The vocabulary's size and the masking are from a survey.
  differences:
    - A sequence holds whole sentences, where the authors take whole paragraphs.
    - The 80/10/10 split is drawn for each piece, where fairseq draws it once for a word.

corpus: {languages: [fr], filters: [oscar2019], dedup: [line]}
tokenizer: {kind: unigram, vocab_size: 32005}
model: {architecture: camembert, size: base}
objective: {masking: dynamic, unit: word, sentence_task: none, input_format: full_sentences}
train:
  steps: 100_000
  batch_size: 8192
  sequence_length: 512
  learning_rate: 7e-4
  warmup_share: 0.1
  betas: [0.9, 0.98]
  max_grad_norm: 0
