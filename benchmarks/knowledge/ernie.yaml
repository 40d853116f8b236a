# A tiny ERNIE from scratch, with Wikidata's triples about FewRel's entities.
extends: ernie
corpus:
  sources: [{path: ../../../shared/data/corpus/en-wikipedia-1.jsonl.gz, max_bytes: 3MB}]
tokenizer: {kind: wordpiece, vocab_size: 4000, lowercase: true}
knowledge:
  triples: ../../../shared/data/tasks/fewrel/wikidata-triples.tsv.gz
  aliases: [../../../shared/data/tasks/fewrel/train.json.gz, ../../../shared/data/tasks/fewrel/dev.json.gz]
  epochs: 10
model: {architecture: bert, size: tiny}
train: {steps: 200, batch_size: 16, sequence_length: 64, learning_rate: 1e-3}
evaluate:
  tasks:
    relations:
      kind: relation
      train: ../../../shared/data/tasks/fewrel/train.json.gz
      test: ../../../shared/data/tasks/fewrel/dev.json.gz
      train_limit: 3000
      learning_rate: 1e-3
