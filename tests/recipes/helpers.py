import gzip
import itertools

from tests.support.shared import shared_data

SHRUNK = (
    "model.size=tiny",
    "train.steps=20",
    "tokenizer.vocab_size=2000",
    "train.batch_size=8",
    "train.sequence_length=64",
)


def sample_of(name, folder, size=300_000):
    """The first documents of one of the shared corpora, as a file of its own."""
    path, written = folder / f"{name}.jsonl", itertools.count()
    with gzip.open(shared_data(f"corpus/{name}.jsonl.gz")) as lines, path.open("wb") as sample:
        while sample.tell() < size or next(written) < 4:
            sample.write(line := lines.readline())
            if not line:
                break
    return path


def sources(folder, *names):
    return f"corpus.sources=[{', '.join(str(sample_of(name, folder)) for name in names)}]"
