"""What the lists that grow with a corpus cost: token shards on a rank, and files on the driver and in the lister.

    python -m benchmarks.lists

The token shards are a whole snapshot's list, in the store's pages. Files are measured at two counts, for the slope.
"""

import gzip
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

from orchestrator.config.corpus import SourceContext
from orchestrator.corpus.steps import source_steps
from orchestrator.data.packing import Cut, PackedSequences
from orchestrator.data.sampling import part_weights
from orchestrator.data.sentences import SentenceFormat, chunks_of
from orchestrator.data.shards import FORMAT, Part, Shard, pack_shard, parts_of
from orchestrator.steps.pages import paged
from orchestrator.steps.step import Result
from orchestrator.store.folder import Folder
from tests.corpus.sources.helpers import configure, page, response, sentence
from tests.support.jobs import build

SHARDS, SHARD_TOKENS, SENTENCE_TOKENS = 375_000, 750_000, 25
CRAWL = "CC-MAIN-2024-22"


def traced(function, *arguments):
    """The bytes that the result holds, and the most that were held on the way."""
    tracemalloc.start()
    _held = function(*arguments)
    try:
        return np.array(tracemalloc.get_traced_memory())
    finally:
        tracemalloc.stop()


def token_shards(scratch):
    span = {"size": 2 * SHARD_TOKENS, "source": 0, "language": "en", "start": 0, "stop": SHARD_TOKENS}
    entries = (span | {"name": f"train/{one:06d}.safetensors", "checksum": f"{one:032x}"} for one in range(SHARDS))
    top = paged(entries, folder := Folder(f"{scratch}/tokens/{'0' * 20}"), "pages/train")
    tokens = Result(folder.url, {"summary": {"format": FORMAT, "parts": {"train": top}}})

    def first_batch():
        parts = parts_of(tokens, "train")
        sequences = PackedSequences(parts, part_weights(parts, [], 1), Cut(2049, 1), 0, None)
        return sequences, sequences.examples(np.arange(1024))

    began = time.process_time()
    first_batch()
    seconds, (held, peak) = time.process_time() - began, traced(first_batch) / 1e6
    print(
        f"{SHARDS:,} token shards in {len(folder.written):,} pages: {held:.0f} MB, at most {peak:.0f}, {seconds:.1f} s"
    )


def sentences():
    places = np.arange(SHARD_TOKENS)
    starts = places % SENTENCE_TOKENS == 0
    shard = Shard(pack_shard(places.astype(np.uint16), places[:: 40 * SENTENCE_TOKENS], starts, starts))
    for name in ("doc_sentences", "sentence_pair"):
        for _ in range(2):  # The first loads the kernels.
            began = time.process_time()
            chunks_of(shard, Part(None, 0, "en", 0, SHARD_TOKENS), SentenceFormat(name, 0.1, "none"), 510, 0)
        print(f"{name}: a rank divides {SHARD_TOKENS / 1e6 / (time.process_time() - began):.0f}M tokens a second")


def mirror(scratch, count):
    paths = [
        f"crawl-data/{CRAWL}/segments/1715971057216.39/warc/CC-MAIN-20240517-{one:05d}.warc.gz" for one in range(count)
    ]
    folder = Folder(f"{scratch}/mirror-{count}")
    folder.write(f"crawl-data/{CRAWL}/warc.paths.gz", gzip.compress("\n".join(paths).encode()))
    Path(folder.url_of(paths[0])).parent.mkdir(parents=True)
    for number, path in enumerate(paths):
        Path(folder.url_of(path)).write_bytes(gzip.compress(response(page(sentence(number)))))
    return folder.url


def kept_archives(url):
    """In one process, so the workers' share counts too."""
    config = configure({"commoncrawl": CRAWL, "base_url": url, "keep_warc": True})
    with tempfile.TemporaryDirectory() as store:
        return build(source_steps(config)[0], config, store)


def listed_files(url):
    context = SourceContext(configure(f"{url}/crawl-data/{CRAWL}/segments"), 0)
    return context.source.find_inputs(context)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        token_shards(scratch)
        sentences()
        for name, function, counts in (
            ("keep_warc", kept_archives, (300, 900)),
            ("A folder", listed_files, (2000, 8000)),
        ):
            function(mirror(scratch, counts[0] // 10))  # Imports and kernels.
            few, many = (traced(function, mirror(scratch, count))[1] for count in counts)
            print(f"{name}: {(many - few) / (counts[1] - counts[0]):,.0f} bytes for each file", flush=True)


if __name__ == "__main__":
    main()
