question: Which of RoBERTa's four input formats is best? As in that paper, the two with pairs have NSP.
base: quickstart
variants:
  segment_pair: {objective.input_format: segment_pair, objective.sentence_task: nsp}
  sentence_pair: {objective.input_format: sentence_pair, objective.sentence_task: nsp}
  full_sentences: {objective.input_format: full_sentences, objective.sentence_task: none}
  doc_sentences: {objective.input_format: doc_sentences, objective.sentence_task: none}
