"""Tagging a file of Dutch sentences, beside `pipeline`: `python -m benchmarks.predicting [--model M] [--documents N]`.

Each side is a whole command with one process for each core. The same command on ten documents gives its start-up.
"""

import argparse
import gzip
import itertools
import json
import os
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.common import print_table
from benchmarks.fine_tuning import timed
from orchestrator.corpus.words import sentence_starts
from tests.evaluation.helpers import evaluate, tiny_model
from tests.support.command import Started
from tests.support.hub import FILES, download
from tests.support.shared import SHARED

CONLL = SHARED / "data/tasks/conll2002-nl"


def sentences():
    for name in ("europarl", "books", "manifestos"):
        with gzip.open(SHARED / f"data/corpus/nl-{name}.jsonl.gz", "rt") as lines:
            for text in (" ".join(json.loads(line)["text"].split()) for line in lines):
                edges = itertools.pairwise([*sentence_starts(text), len(text)])
                yield from (text[start:end].strip() for start, end in edges if 20 < end - start < 1000)


def write_documents(path, count):
    rows = ({"id": str(number), "text": text} for number, text in zip(range(count), itertools.cycle(sentences())))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tagger(folder, model):
    """The run's address and the model's folder. `tiny` has 2 layers × 128, and learns CoNLL-2002 from nothing."""
    task = {"kind": "tagging", "test": CONLL / "ned.testa.gz", "limit": 10}
    if model != "tiny":
        return evaluate(folder, download(model), {"ner": task}).config.run_url, download(model)
    tokenizer = download(name := "google-bert/bert-base-cased", FILES[name])
    tiny_model(folder / "tiny", "bert", tokenizer, hidden_size=128, intermediate_size=512)
    done = evaluate(folder, "./tiny", {"ner": task | {"train": CONLL / "ned.train.gz", "epochs": 1}})
    return done.config.run_url, done.fine_tuned("ner")


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    """Of all its processes. Unlike the clock, it says something on a machine that has other work too."""
    command_mb: int = 0
    worker_mb: int = 0


def ours(run, source, kill_after_parts=None):
    started, peaks, cpu = time.perf_counter(), {}, {}
    words = ("predict", run, "--input", source, "--output", "out.jsonl")
    with Started(*words, cwd=source.parent) as command:
        driver = psutil.Process(command.process.pid)
        while command.process.poll() is None:
            with suppress(psutil.Error):
                for one in (driver, *driver.children(recursive=True)):
                    peaks[one], cpu[one] = max(one.memory_info().rss >> 20, peaks.get(one, 0)), sum(one.cpu_times()[:2])
            if kill_after_parts and len(list(Path(run).glob("predicting/*/predictions/*/parts/0*"))) > kill_after_parts:
                command.process.send_signal(signal.SIGKILL)
            time.sleep(0.25)
        assert command.process.returncode == (-signal.SIGKILL if kill_after_parts else 0), command.stderr
    return Cost(time.perf_counter() - started, sum(cpu.values()), peaks.pop(driver), max(peaks.values()))


def theirs(model, source, batch_size):
    command, cores = ("-m", "benchmarks.pipeline_peer", model, source, source.with_name("theirs")), os.cpu_count()
    before = sum(os.times()[2:4])
    with ThreadPoolExecutor(cores) as threads:
        seconds = max(threads.map(lambda number: timed(*command, batch_size, number, cores)[0], range(cores)))
    return Cost(seconds, sum(os.times()[2:4]) - before)


def checked(output, count):
    """The number of entities."""
    lines = [json.loads(line) for line in output.read_bytes().splitlines()]
    assert [line["id"] for line in lines] == list(map(str, range(count)))
    assert all(line["text"][one["start"] : one["end"]] == one["text"] for line in lines for one in line["entities"])
    return sum(len(line["entities"]) for line in lines)


def speed(folder, run, model, count):
    sources = [write_documents(folder / f"{size}.jsonl", size) for size in (10, count)]
    sample = max(count // 75, 16)
    batch_size = timed("-m", "benchmarks.pipeline_peer", model, sources[1], "", "best", sample)[1].split()[-1]
    sides = {
        "orchestrator": partial(ours, run),
        f"pipeline at {batch_size}": partial(theirs, model, batch_size=batch_size),
    }

    def rows():
        for name, side in sides.items():
            start, whole = map(side, sources)
            rates = (f"{count / (whole[clock] - start[clock]):,.1f}" for clock in (0, 1))
            yield [name, f"{whole.seconds:.0f}", f"{start.seconds:.0f}", *rates]

    header = ["", "Whole command, s", "Start-up, s", "Documents after it, per second", "Per CPU second"]
    print_table(f"Tagging {count:,} documents", header, list(rows()))
    checked(folder / "out.jsonl", count)


def memory(folder, run, count):
    tenth = ours(run, write_documents(folder / "in.jsonl", count // 10))
    killed = ours(run, write_documents(folder / "in.jsonl", count), kill_after_parts=20)
    resumed = ours(run, folder / "in.jsonl")
    rows = {f"{count // 10:,}": tenth, f"{count:,}, until the kill": killed, f"{count:,}, resumed": resumed}
    print_table(
        f"No row lost or doubled, and each of {checked(folder / 'out.jsonl', count):,} entities is at its offsets",
        ["Documents", "Seconds", "Peak MB of the command", "Of its largest worker"],
        [[name, f"{seconds:.0f}", *peaks] for name, (seconds, _, *peaks) in rows.items()],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="tiny", help="`tiny`, or a tagger on the hub.")
    parser.add_argument("--documents", type=int, default=100_000)
    parser.add_argument("--memory", action="store_true", help="Measure memory, and kill the command, instead.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run, model = tagger(Path(folder), options.model)
        if options.memory:
            memory(Path(folder), run, options.documents)
        else:
            speed(Path(folder), run, model, options.documents)


if __name__ == "__main__":
    main()
