# orchestrator sweep albert-on-roberta corpus.sources=[text.jsonl]
question: On RoBERTa's data and objective, what do ALBERT's shared layers and factorised embeddings cost?
base: roberta
vary:
  model.architecture: [roberta, albert]
