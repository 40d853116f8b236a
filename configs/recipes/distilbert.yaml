published:
  title: DistilBERT
  citation: "Sanh et al. 2019, DistilBERT, a distilled version of BERT; huggingface/transformers-research-projects"
  data: BooksCorpus and English Wikipedia
  parameters: 66_000_000
  scores: {GLUE: 77.0, MNLI: 82.1, SST-2: 91.3}
  unconfirmed:
    - The batch size.
  differences:
    - Every token is as likely to be masked, where the authors favour rare ones.
    - The position embeddings are trained, where the authors freeze them.

corpus: {languages: [en], filters: [], dedup: []}
model: {architecture: distilbert, size: base}
objective: {kind: distillation, teacher: google-bert/bert-base-uncased, masking: dynamic, temperature: 2}
train:
  epochs: 3
  batch_size: 4096
  sequence_length: 512
  micro_batch_size: 4  # Both models' logits are kept for every token.
  learning_rate: 5e-4
  warmup_share: 0.05
  betas: [0.9, 0.98]
  max_grad_norm: 5
