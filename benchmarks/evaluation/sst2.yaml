# DistilBERT fine-tuned on a sample of SST-2. The data is in ../shared/data, beside the repository.
model: {pretrained: distilbert/distilbert-base-uncased}
evaluate:
  tasks:
    sst2:
      kind: classification
      train: ../../../shared/data/tasks/sst2/train.tsv.gz
      test: ../../../shared/data/tasks/sst2/dev.tsv.gz
      train_limit: 4000
      epochs: 1
      learning_rate: 5e-5
