"""From the entries of `corpus.sources` to raw text in Parquet shards. Every record is kept or counted."""
