published:
  title: RoBERTa base
  citation: "Liu et al. 2019, RoBERTa: A Robustly Optimized BERT Pretraining Approach; fairseq"
  data: Books, Wikipedia, CC-News, OpenWebText and Stories, 160 GB
  parameters: 125_000_000
  scores: {MNLI: 87.6, SST-2: 94.8}
  differences:
    - The vocabulary is learnt from your corpus, where RoBERTa took GPT-2's.

corpus: {languages: [en], filters: [], dedup: []}
tokenizer: {kind: byte_bpe, vocab_size: 50265}
model: {architecture: roberta, size: base}
# doc_sentences scored a little higher in the paper, but the final model kept its batch size constant.
objective: {masking: dynamic, unit: subword, sentence_task: none, input_format: full_sentences}
train:
  steps: 500_000
  batch_size: 8192
  sequence_length: 512
  learning_rate: 6e-4  # large: 4e-4, with a warm-up of 0.06
  warmup_share: 0.048
  betas: [0.9, 0.98]
  max_grad_norm: 0
