# Give it corpus.sources, knowledge.triples, and knowledge.aliases or knowledge.anchors to find the entities by.
published:
  title: ERNIE, of Tsinghua
  citation: "Zhang et al. 2019, ERNIE: Enhanced Language Representation with Informative Entities; thunlp/ERNIE"
  data: English Wikipedia, with its links tied to 5 million Wikidata entities
  parameters: 114_000_000
  scores: {FIGER accuracy: 57.19, Open Entity F1: 75.56, FewRel F1: 88.32, TACRED F1: 67.97}
  differences:
    - An aggregator ends in a residual connection and a norm, as in the authors' code.
    - A mention is any occurrence of a name, and stands for that name's one entity. The authors take each link as it is.
    - Sequences with few entities are kept.

corpus: {languages: [en], filters: [], dedup: []}
knowledge: {dimensions: 100}
model: {pretrained: google-bert/bert-base-uncased}
objective: {kind: entities, masking: static, sentence_task: nsp, input_format: segment_pair}
train:
  epochs: 1
  batch_size: 512
  sequence_length: 256
  learning_rate: 5e-5
  warmup_share: 0.1
  betas: [0.9, 0.999]
