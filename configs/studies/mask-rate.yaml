question: Is 15% the right share of tokens to predict?
base: quickstart
vary:
  objective.mask_rate: [0.15, 0.25, 0.4]
