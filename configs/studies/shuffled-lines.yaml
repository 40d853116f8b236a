# orchestrator sweep shuffled-lines base=mine.yaml held_out=[other-documents.jsonl]
question: What is lost by training on shuffled lines, as RobBERT did, and not on whole documents?
base: quickstart
vary:
  corpus.shuffle_lines: [false, true]
