# This is the general phase. For the task phase, give a task of `evaluate`
#   distillation: {teacher: google-bert/bert-base-uncased, augment: 20}
published:
  title: TinyBERT with 4 layers
  citation: "Jiao et al. 2020, TinyBERT: Distilling BERT for Natural Language Understanding; huawei-noah/Pretrained-Language-Model"
  data: English Wikipedia
  parameters: 14_500_000
  scores: {Share of the teacher's GLUE score: 96.8}
  unconfirmed:
    - The corpus, the warm-up, and the width of the feed-forward layers, which is four times the model's here.
  differences:
    - The errors are averaged over real tokens, and not over padding too.

corpus: {languages: [en], filters: [], dedup: []}
model: {architecture: bert, size: 14m}  # The student needs as many heads as its teacher.
objective: {kind: layer_distillation, teacher: google-bert/bert-base-uncased, input_format: segment_pair}
train:
  epochs: 3
  batch_size: 256
  sequence_length: 128
  learning_rate: 5e-5
  warmup_share: 0.1
  betas: [0.9, 0.999]
