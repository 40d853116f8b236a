"""FineWeb's pipeline in datatrove, on one core. `benchmarks/corpus.py` runs this in datatrove's own environment.

Usage: datatrove_peer.py WARC_FOLDER GLOB LANGUAGE_MODEL OUTPUT_FOLDER

It gets its fastest settings: extraction in the same process, xxhash, uncompressed files, and nothing timed until its
models are loaded.
"""

import json
import sys
import time
from collections import deque

from datatrove.pipeline import filters
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.extractors import Trafilatura
from datatrove.pipeline.readers import JsonlReader, WarcReader
from datatrove.pipeline.writers import JsonlWriter
from datatrove.utils.hashing import HashConfig
from datatrove.utils.text import split_into_words
from fasttext.FastText import _FastText
from loguru import logger


def run(*steps):
    documents = None
    for step in steps:
        documents = step(documents, 0, 1)
    deque(documents or (), maxlen=0)


def extract(pages, rank, world_size):
    for page in pages:
        page.text = EXTRACTOR.extract(page.text)
        if page.text:
            yield page


def noting(ids):
    def note(documents, rank, world_size):
        for document in documents:
            ids.append(document.id)
            yield document

    return note


def writer(folder):
    return JsonlWriter(folder, compression=None)


def clean(output, language):
    """Returns the ids of the documents that are English, that pass the filters, and that survive."""
    english, filtered, kept = [], [], []
    config = minhash.MinhashConfig(hash_config=HashConfig(precision=64, hash_fc="xxhash"))
    run(
        JsonlReader(f"{output}/extracted"),
        language,
        noting(english),
        filters.GopherRepetitionFilter(),
        filters.GopherQualityFilter(),
        filters.C4QualityFilter(filter_no_terminal_punct=False),
        filters.FineWebQualityFilter(),
        noting(filtered),
        writer(f"{output}/filtered"),
        minhash.MinhashDedupSignature(f"{output}/signatures", config),
    )
    buckets = minhash.MinhashDedupBuckets(f"{output}/signatures", f"{output}/buckets", config=config)
    for bucket in range(config.num_buckets):
        buckets.run(None, bucket, config.num_buckets)
    run(minhash.MinhashDedupCluster(f"{output}/buckets", f"{output}/removed", config))
    run(
        JsonlReader(f"{output}/filtered"),
        minhash.MinhashDedupFilter(f"{output}/removed"),
        noting(kept),
        writer(f"{output}/final"),
    )
    return {"english": english, "filtered": filtered, "kept": kept}


def main(folder, pattern, model, output):
    logger.remove()
    language = filters.LanguageFilter(["en"])
    language.model._model = _FastText(model)
    split_into_words("Loads spaCy.")
    EXTRACTOR.extract("<html><body><p>Loads trafilatura.</p></body></html>")
    start = time.process_time()
    run(WarcReader(folder, glob_pattern=pattern), extract, writer(f"{output}/extracted"))
    extracted = time.process_time()
    ids = clean(output, language)
    print(json.dumps(ids | {"extraction": extracted - start, "cleaning": time.process_time() - extracted}))


EXTRACTOR = Trafilatura(favour_precision=True)

if __name__ == "__main__":
    main(*sys.argv[1:])
