question: Does predicting the next sentence, or the order of two, help?
base: quickstart
vary:
  sentence_task:
    # All three see pairs, so that only the loss and the second segment differ.
    none: {objective.sentence_task: none, objective.input_format: segment_pair}
    nsp: {objective.sentence_task: nsp, objective.input_format: segment_pair}
    sop: {objective.sentence_task: sop, objective.input_format: segment_pair}
