"""Embedding models beside sentence-transformers: `python -m benchmarks.embeddings [scores] [training] [label-free]`.

Times are those of whole commands, from the start of Python to a saved model and its score.
"""

import argparse
import csv
import gzip
import json
import os
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import yaml

from benchmarks.common import print_table
from benchmarks.fine_tuning import timed
from orchestrator.evaluation.corpus_pairs import pairs_in
from orchestrator.training.devices import has_fast_bf16
from tests.evaluation import sentence_peer
from tests.support.hub import download
from tests.support.shared import SHARED

TASKS, CORPUS = SHARED / "data/tasks", SHARED / "data/corpus"
SQUAD_TRAIN, SQUAD_TEST = TASKS / "squad1/train-squadshifts-new-wiki.json.gz", TASKS / "squad1/dev-xquad.en.json.gz"
SETTINGS = {"epochs": 1, "batch_size": 32, "learning_rate": 1e-4, "max_length": 128}
SETTINGS["precision"] = "bf16" if has_fast_bf16(torch.device("cpu")) else "fp32"


def run(folder, model, tasks, seeds=1, **sections):
    """The seconds that `orchestrator run` takes, and each task's details."""
    config = {"model": {"pretrained": model}, "evaluate": {"tasks": tasks, "seeds": seeds}, **sections}
    Path(folder, "run.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(config, default=str))))
    seconds, printed = timed("-m", "orchestrator", "run", "run.yaml", "--until", "evaluate", "--json", cwd=folder)
    details = Path(json.loads(printed)["stages"]["evaluate"]["url"], "details.json")
    return seconds, json.loads(details.read_text())["model"]["tasks"]


def scores(folder, options):
    model, stsb = download("sentence-transformers/all-MiniLM-L6-v2"), TASKS / "stsb/dev.tsv.gz"
    tasks = {"SQuAD": {"kind": "retrieval", "test": SQUAD_TEST}, "STS-B": {"kind": "similarity", "test": stsb}}
    ours, peer = run(folder, model, tasks)[1], sentence_peer.load(model)
    theirs = {
        "SQuAD": sentence_peer.retrieval_scores(peer, SQUAD_TEST),
        "STS-B": sentence_peer.similarity_scores(peer, stsb),
    }
    rows = [
        [f"{task} {name}", f"{value['mean']:.5f}", f"{theirs[task][name]:.5f}" if name in theirs[task] else ""]
        for task in tasks
        for name, value in ours[task]["metrics"].items()
    ]
    print_table("all-MiniLM-L6-v2 as it is", ["", "orchestrator", "sentence-transformers"], rows)


def training(folder, options):
    """Both sides train their seeds side by side, with an equal share of the cores for each."""
    model, pairs, seeds = download("distilbert/distilbert-base-uncased"), Path(folder, "pairs.jsonl"), options.seeds
    chosen = random.Random(0).sample(sentence_peer.squad_pairs(SQUAD_TRAIN), options.pairs)
    pairs.write_text("".join(json.dumps({"query": query, "document": text}) + "\n" for query, text in chosen))
    task = {"kind": "retrieval", "test": options.test, "max_length": SETTINGS["max_length"]}

    def peer(seed):
        given = (model, pairs, options.test, json.dumps(SETTINGS), seed, max(os.cpu_count() // seeds, 1))
        seconds, printed = timed("-m", "benchmarks.sentence_trainer_peer", *given)
        return seconds, float(printed.split()[-1])

    rows = [["untrained", "", f"{_ndcg(run(folder, model, {'squad': task})[1]['squad'])[0]:.4f}"]]
    seconds, ours = run(folder, model, {"squad": task | SETTINGS | {"train": pairs}}, seeds)
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        times, theirs = zip(*threads.map(peer, range(seeds)), strict=True)
    peer_seconds = max(max(times), sum(times) / os.cpu_count())
    for name, whole, own in (("orchestrator", seconds, _ndcg(ours["squad"])), ("their trainer", peer_seconds, theirs)):
        rows.append([name, f"{whole:.0f}", ", ".join(f"{one:.4f}" for one in own)])
    print_table(f"DistilBERT, {options.pairs} pairs of SQuAD, {SETTINGS}", ["", "Seconds", "ndcg@10, by seed"], rows)


def _ndcg(entry, metric="ndcg@10"):
    return entry["metrics"][metric]["values"]


def label_free(folder, options):
    """It trains on books and debates. One test has pairs that people have labelled, and one is from Wikipedia."""
    chance = random.Random(0)
    with gzip.open(CORPUS / "nl-wikipedia.jsonl.gz", "rt") as lines:
        spans = [
            (one.query, one.rest) for line in lines for one in pairs_in("", json.loads(line)["text"], None, chance)
        ]
    sick = csv.DictReader(sentence_peer.text_in(TASKS / "sick-nl/SICK_NL.txt.gz").splitlines(), delimiter="\t")
    entailed = [
        (row["sentence_A"], row["sentence_B"])
        for row in sick
        if (row["SemEval_set"], row["entailment_label"]) == ("TEST", "ENTAILMENT")
    ]
    for name, pairs in {"wikipedia": chance.sample(spans, 150), "sick": chance.sample(entailed, 300)}.items():
        with Path(folder, f"{name}.csv").open("w") as file:
            csv.writer(file).writerows([("query", "document"), *pairs])
    tests = {name: f"{name}.csv" for name in ("wikipedia", "sick")}
    task = {"kind": "retrieval", "test": tests, "max_length": SETTINGS["max_length"]}
    tasks = {"untrained": task, "trained": task | SETTINGS | {"corpus_pairs": options.pairs}}
    corpus = {"sources": [CORPUS / "nl-books.jsonl.gz", CORPUS / "nl-europarl.jsonl.gz"]}
    found = run(folder, download("distilbert/distilbert-base-multilingual-cased"), tasks, corpus=corpus)[1]
    columns = [("untrained", "ndcg@10"), ("trained", "ndcg@10"), ("trained", "bm25_ndcg@10")]
    rows = [[test, *(f"{_ndcg(found[f'{name}/{test}'], metric)[0]:.3f}" for name, metric in columns)] for test in tests]
    print_table(f"Multilingual DistilBERT, {options.pairs} pairs from Dutch text: ndcg@10", ["", *tasks, "BM25"], rows)


def main():
    parts = {"scores": scores, "training": training, "label-free": label_free}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Of {', '.join(parts)}. By default, all.")
    parser.add_argument("--pairs", type=int, default=640)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--test", default=SQUAD_TEST, help="A SQuAD file, for `training`.")
    options = parser.parse_args()
    for name in options.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](folder, options)


if __name__ == "__main__":
    main()
