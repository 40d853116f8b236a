# orchestrator sweep masking base=mine.yaml
question: Do fresh masks, or whole words, make a better encoder? Static masks differ only after the first epoch.
base: quickstart
vary:
  masking:
    static: {objective.masking: static, objective.copies: 1}
    dynamic: {objective.masking: dynamic}
  objective.unit: [subword, word]
