# orchestrator sweep cleaning base=mine.yaml held_out=[good-text.jsonl]
question: Do quality filters and deduplication make a better model?
base: quickstart
vary:
  filters:
    fineweb: {corpus.filters: [fineweb]}
    none: {corpus.filters: []}
  dedup:
    minhash: {corpus.dedup: [exact, minhash]}
    none: {corpus.dedup: []}
