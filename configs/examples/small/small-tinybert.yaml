# TinyBERT, briefly taught by BERT.
extends: tinybert
corpus:
  sources: [{path: ../../../../shared/data/corpus/en-news-abc.jsonl.gz, max_bytes: 2MB}]
train: {steps: 100, batch_size: 8, sequence_length: 64, learning_rate: 5e-4}
evaluate:
  tasks:
    sentiment:
      kind: classification
      train: ../../../../shared/data/tasks/sst2/train.tsv.gz
      test: ../../../../shared/data/tasks/sst2/dev.tsv.gz
      train_limit: 500
      distillation: {teacher: google-bert/bert-base-uncased, teacher_epochs: 1, layer_epochs: 1, augment: 1}
