"""Multilingual BERT moved to a Dutch vocabulary, beside itself as published: `python -m benchmarks.adaptation`."""

import argparse
import gzip
import json
import re
import tempfile
from pathlib import Path

import orchestrator
from benchmarks.common import TIMEOUT, print_table
from orchestrator.pipeline.forecast import forecast
from tests.support.hub import download
from tests.support.jobs import InProcess
from tests.support.shared import shared_data
from tests.support.training import execute

MBERT = "google-bert/bert-base-multilingual-cased"
NER = "benchmarks/evaluation/dutch-ner.yaml"


def newspaper(folder):
    """The articles of the task's training split, without their labels. The test split is not among them."""
    with gzip.open(shared_data("tasks/conll2002-nl/ned.train.gz"), "rt", encoding="utf-8") as file:
        articles = re.split(r"-DOCSTART-.*", file.read())
    path = Path(folder, "newspaper.jsonl")
    with path.open("w") as output:
        for article in filter(str.strip, articles):
            sentences = (" ".join(re.findall(r"^\S+", lines, re.M)) for lines in article.strip().split("\n\n"))
            print(json.dumps({"text": "\n".join(sentences)}), file=output)
    return str(path)


def rows(options, scratch):
    def run(config, name, settings, until=None):
        loaded = orchestrator.load(config, {"store": options.store, "name": name, **settings})
        return execute(loaded, until, restart=True, compute=InProcess(threads=options.threads, timeout=TIMEOUT))

    def tokens_per_word(outcome):
        return f"{outcome.result('tokenizer').summary['languages']['nl']['pieces_per_word']:.2f}"

    def losses(outcome):
        summary = outcome.result("train").summary
        return f"{summary['validation_loss']:.2f} ({summary['unigram_loss']:.2f})"

    def f1(name, model):
        outcome = run(NER, name, {"model.pretrained": model, "evaluate.seeds": options.seeds})
        score = outcome.result("evaluate").summary["model"]["tasks"]["ner"]["metrics"]["f1"]["mean"]
        return f"{100 * score:.1f}", f"{forecast(outcome.config)['parameters']:,}"

    sources = [f"{shared_data('corpus')}/nl-*.jsonl.gz"]
    if options.text == "news":
        sources = [newspaper(scratch), str(shared_data("corpus/nl-wikipedia.jsonl.gz"))]
    data = {"corpus": {"sources": sources, "filters": [], "dedup": []}, "tokens.validation_share": 0.02}
    adapt = data | {
        "tokenizer": {"kind": options.kind, "vocab_size": 8000},
        "train": {"batch_size": 16, "sequence_length": 128, "validation_sequences": 128},
    }
    # One step at no rate to speak of, so that the loss is the pipeline's own validation.
    moved = run("adapt", "moved", adapt | {"train.steps": 1, "train.learning_rate": 1e-30}, "train")
    yield "Moved", losses(moved), tokens_per_word(moved), "", ""
    own = run("adapt", "own", data | {"tokenizer": None}, "tokenizer")
    if not options.steps:
        yield "mBERT", "", tokens_per_word(own), "", ""
        return
    adapted = run("adapt", "adapted", adapt | {"train.steps": options.steps}, "export")
    scores = f1("ner-adapted", adapted.stages["export"]["url"])
    yield f"After {options.steps} steps", losses(adapted), tokens_per_word(adapted), *scores
    yield "mBERT", "", tokens_per_word(own), *f1("ner-mbert", MBERT)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", choices=["general", "news"], default="general", help="The corpus.")
    parser.add_argument("--kind", default="trimmed_wordpiece", help="The new tokenizer's.")
    parser.add_argument("--steps", type=int, default=60, help="Of 16 × 128 tokens. With 0, the model is only moved.")
    parser.add_argument("--seeds", type=int, default=1, help="Fine-tunings of each model.")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--store", help="A store to keep. By default, a temporary one.")
    options = parser.parse_args()
    download(MBERT)
    with tempfile.TemporaryDirectory() as scratch:
        options.store = options.store or scratch
        header = ["Model", "Held-out loss (unigram)", "Tokens per word", "NER F1", "Parameters"]
        print_table(f"mBERT and 8,000 Dutch {options.kind} tokens", header, list(rows(options, scratch)))
