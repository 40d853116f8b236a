# A decoder, since those compare in bits per byte. With an encoder as the base, it needs `evaluate` tasks.
question: Which kind of tokenizer, and how large a vocabulary?
base:
  extends: quickstart
  model: {architecture: llama, config: null}
  objective: null
budget: flops
design: one_at_a_time
vary:
  tokenizer.kind: [unigram, bpe, byte_bpe]
  tokenizer.vocab_size: [4000, 2000, 8000]
