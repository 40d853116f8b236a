published:
  title: RobBERT v2
  citation: "Delobelle et al. 2020, RobBERT: a Dutch RoBERTa-based Language Model; iPieter/RobBERT"
  data: Dutch OSCAR 2019, deduplicated and shuffled by line, 39 GB
  parameters: 117_000_000
  scores: {DBRD: 95.1, die/dat: 99.23, LassySmall POS: 96.4, CoNLL-2002 F1: 89.08}
  unconfirmed:
    - Masking is dynamic because the authors used fairseq's recipe. A survey calls it static.
  differences:
    - The rate is fairseq's advice for this batch size. The authors' README gives 1e-6.

corpus: {languages: [nl], filters: [oscar2019], dedup: [line], shuffle_lines: true}
tokenizer: {kind: byte_bpe, vocab_size: 40000}
model: {architecture: roberta, size: base}
objective: {masking: dynamic, unit: subword, sentence_task: none, input_format: full_sentences}
train:
  epochs: 2
  batch_size: 8192
  sequence_length: 512
  learning_rate: 7e-4
  warmup_share: 0.0625  # 1,000 of about 16,000 steps
  betas: [0.9, 0.98]
  weight_decay: 0.1
  max_grad_norm: 0
