# Multilingual BERT fine-tuned on a sample of CoNLL-2002 Dutch. The data is in ../shared/data, beside the repository.
model: {pretrained: google-bert/bert-base-multilingual-cased}
evaluate:
  tasks:
    ner:
      kind: tagging
      train: ../../../shared/data/tasks/conll2002-nl/ned.train.gz
      test: ../../../shared/data/tasks/conll2002-nl/ned.testa.gz
      train_limit: 2560
      limit: 1000
      epochs: 1
      batch_size: 16
      learning_rate: 1e-4
