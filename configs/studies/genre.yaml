# The base needs two sources, one for each genre. Give both the same `max_bytes`, or size is compared too.
question: Does a mix of genres beat either alone? All arms are scored on held-out text of both.
base:
  extends: quickstart
  corpus:
    sources: [{path: "demo://speeches.jsonl", max_bytes: 1MB}, {docstrings: [torch], max_bytes: 1MB}]
variants:
  both: {corpus.sources.*.sample: 0.5}
  first: {corpus.sources.1: null}
  second: {corpus.sources.0: null}
