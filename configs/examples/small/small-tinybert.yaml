# TinyBERT, briefly taught by BERT.
extends: tinybert
corpus:
  sources: [{path: "demo://speeches.jsonl", max_bytes: 2MB}]
train: {steps: 100, batch_size: 8, sequence_length: 64, learning_rate: 5e-4}
evaluate:
  tasks:
    century:
      kind: classification
      train: demo://century-train.jsonl
      test: demo://century-test.jsonl
      train_limit: 500
      distillation: {teacher: google-bert/bert-base-uncased, teacher_epochs: 1, layer_epochs: 1, augment: 1}
