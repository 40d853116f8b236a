# Our advice for a small corpus: a multilingual model, moved to a vocabulary of your language. Set corpus.sources.
corpus: {filters: [auto], dedup: [exact, minhash]}
# WordPiece drops white space: give a decoder `unigram` or `byte_bpe`.
tokenizer: {kind: trimmed_wordpiece, vocab_size: 16000}
model: {pretrained: google-bert/bert-base-multilingual-cased}
train:
  epochs: 3
  batch_size: 64
  sequence_length: 256
  learning_rate: 1e-4
  embedding_rate_factor: 10
  embeddings_first_share: 0.25
  warmup_share: 0.06
