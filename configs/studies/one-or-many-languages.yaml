# orchestrator sweep one-or-many-languages corpus.sources=[my-language/,other-languages/]
# A decoder, since those compare in bits per byte. With an encoder as the base, it needs `evaluate` tasks.
question: Is a model for one language better at it than a model for many? Both are scored on that language.
base:
  extends: quickstart
  corpus: {sources: null, languages: [], filters: []}
  model: {architecture: llama, config: null}
  objective: null
tokenizers: own
variants:
  one: {corpus.sources.1: null}
  many: {tokenizer.language_exponent: 0.7, train.language_exponent: 0.7}
