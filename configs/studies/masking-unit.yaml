# The held-out loss is under whole-word masks, which favours arms that train on them. Add tasks to settle it.
question: Is it better to mask pieces, whole words or runs of words?
base: quickstart
vary:
  objective.unit: [subword, word, ngram]
