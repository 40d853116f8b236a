# BERT trained further on a field's own text, as BioBERT was, and scored beside the model that it started from.
extends: biobert

corpus:
  sources: [abstracts/*.jsonl.gz]
  dedup: [exact]

# A `tokenizer` section would move the model to a vocabulary of this text: see docs/adaptation.md.
train: {epochs: 3, batch_size: 64, sequence_length: 256, learning_rate: 5e-5, warmup_share: 0.06}

evaluate:
  baseline: google-bert/bert-base-cased
  tasks:
    diseases: {kind: tagging, train: ncbi-disease/train.tsv, test: ncbi-disease/test.tsv}
