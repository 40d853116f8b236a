"""`pipeline`'s side of `benchmarks.predicting`: one of several processes, each with one thread and every nth line."""

import itertools
import json
import sys
import time

import torch
import transformers

BATCH_SIZES = (1, 4, 16, 64, 256)


def documents(source, *lines):
    with open(source) as stream:
        yield from map(json.loads, itertools.islice(stream, *lines))


def fastest_batch_size(tag, source, count):
    def seconds(size):
        started = time.process_time()
        list(tag((one["text"] for one in documents(source, count)), batch_size=size))
        return time.process_time() - started

    seconds(BATCH_SIZES[1])
    return min((size for size in BATCH_SIZES if size <= count), key=seconds)


def main(model, source, output, batch_size, *share):
    """With a `batch_size` of `best`, it prints the fastest for so many lines."""
    torch.set_num_threads(1)
    tag = transformers.pipeline("token-classification", model, aggregation_strategy="first", stride=64, device="cpu")
    if batch_size == "best":
        return print(fastest_batch_size(tag, source, int(share[0])))
    lines = (int(share[0]), None, int(share[1]))
    found = tag((one["text"] for one in documents(source, *lines)), batch_size=int(batch_size))
    with open(f"{output}.{share[0]}", "w") as stream:
        for document, entities in zip(documents(source, *lines), found, strict=True):
            stream.write(json.dumps(document | {"entities": entities}, ensure_ascii=False, default=float) + "\n")
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
