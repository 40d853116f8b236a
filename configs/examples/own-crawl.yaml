# A small encoder from sites of your own. The crawler keeps to their hosts and obeys robots.txt.
extends: modernbert

corpus:
  sources:
    - crawl:
        seeds: ["https://example.org/"]
        max_pages: 100_000
  filters: [fix_unicode, fineweb, mask_personal_data]

tokenizer: {vocab_size: 16000}
model: {size: small}
train: {epochs: 10, batch_size: 128, sequence_length: 256, learning_rate: 1e-3}
