# It learns to answer questions, and reads no corpus. Give it knowledge.triples and objective.questions.
published:
  title: KagNet
  citation: "Lin et al. 2019, KagNet: Knowledge-Aware Graph Networks for Commonsense Reasoning; INK-USC/KagNet"
  data: CommonsenseQA and English ConceptNet
  scores: {CommonsenseQA: 64.46, CommonsenseQA test: 58.9}
  differences:
    - The encoder is BERT base and learns with the rest, where the authors freeze a BERT large. The rate suits that.
    - The loss is a softmax over the options, and the last layer also reads the statement, as in the authors' code.
    - A statement keeps its 16 best pairs of concepts, each with its 8 best paths.
    - Concepts are found by their spelling and English endings, with no lemmatiser.
    - Relations are not merged, and TransE starts at random, not from GloVe.

knowledge: {dimensions: 100}
model: {pretrained: google-bert/bert-base-uncased}
objective: {kind: reasoning}
train:
  epochs: 3
  batch_size: 50
  sequence_length: 64
  micro_batch_size: 10  # Questions, each with all its options.
  learning_rate: 5e-5
  betas: [0.9, 0.999]
  weight_decay: 1e-4
