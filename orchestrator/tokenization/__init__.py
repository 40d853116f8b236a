"""The `tokenizer` stage, which learns a vocabulary, and the `tokens` stage, which encodes the corpus into shards."""
