published:
  title: BioBERT v1.1
  citation: "Lee et al. 2020, BioBERT: a pre-trained biomedical language representation model for biomedical text mining; dmis-lab/biobert"
  data: PubMed abstracts, 4.5 billion words
  parameters: 108_300_000
  scores: {NER F1 over the previous best: 0.62, Relation F1 over the previous best: 2.80, QA MRR over the previous best: 12.24}
  unconfirmed:
    - The batch size and the sequence length. The optimiser and the schedule are taken to be BERT's.

corpus: {languages: [en], filters: [], dedup: []}
model: {pretrained: google-bert/bert-base-cased}  # Its vocabulary stays as it is.
objective: {kind: mlm, masking: static, unit: subword, sentence_task: nsp, input_format: segment_pair}
train:
  steps: 1_000_000
  batch_size: 192
  sequence_length: 512
  learning_rate: 1e-4
  warmup_share: 0.01
  betas: [0.9, 0.999]
