# A Dutch encoder from Common Crawl. Dutch is about 2% of a crawl, so most pages are dropped before extraction.
extends: modernbert
store: s3://my-bucket/models

corpus:
  sources:
    - commoncrawl: CC-MAIN-2024-22
  languages: [nl]

train:
  tokens: 20_000_000_000
  workers: {min: 4, max: 8}
