"""Runs the manual's commands, for a few steps and with the ranks on gloo in place of Ray.

The tutorial runs as it is written, with less to train on. The other pages' commands then take its run and its files for
the ones that they name, and `submit` stops at a dry run. tests/cluster takes `submit` and `doctor` to real clusters.
"""

import csv
import gzip
import itertools
import json
import re
import shutil
from contextlib import chdir

import pytest

from tests.docs.pages import blocks, commands
from tests.support.cli import status_of
from tests.support.ranks import ROOT
from tests.support.shared import shared_data

TUTORIAL, README = ROOT / "docs/tutorial.md", ROOT / "README.md"
STAND_INS = {
    r".*/runs/[\w-]+": "store/runs/mine",
    r"(dutch|corpus|scores)\.yaml": "mine.yaml",
    r"(sample|notes)\.jsonl": "text/first.txt",
    r"corpus\.sources=.*": "corpus.sources=[text/]",
    r".*?(slurm|kubernetes|ray)\.yaml": rf"{ROOT}/cluster/\1.yaml",
    r"~/model": "model",
    "ner": "topic",
    "20000": "2",
}
ADDED = {"submit": ["store=s3://models/demo", "--dry-run"], "sweep": ["seeds=[0]", "base=small.yaml"]}


def in_fewer_steps(words):
    """A thousandth of the steps that a command names, or else 2. And few pairs for the tutorial's search."""
    named = [int(word.partition("=")[2]) // 1000 for word in words if word.startswith("train.steps=")]
    fewer = ["evaluate.tasks.search.corpus_pairs=64"] * (words[:2] == ["run", "mine.yaml"])
    return [*words, f"train.steps={max([2, *named])}", *fewer] if words[0] in ("run", "sweep") else words


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """What the tutorial asks its reader to bring."""
    folder = tmp_path_factory.mktemp("reader")
    (folder / "text").mkdir()
    with gzip.open(shared_data("corpus/en-wikipedia-1.jsonl.gz"), "rt") as lines:
        for name, line in zip(["first", *range(24)], lines, strict=False):
            (folder / f"text/{name}.txt").write_text(json.loads(line)["text"][:20_000])
    with gzip.open(shared_data("tasks/sst2/dev.tsv.gz"), "rt") as lines:
        rows = [line.rstrip("\n").split("\t") for line in itertools.islice(lines, 1, 41)]
    for name, part in {"train.csv": rows[:30], "test.csv": rows[30:]}.items():
        with (folder / name).open("w") as file:
            csv.writer(file).writerows([("text", "label"), *part])
    (config,) = (text for page, text in blocks("yaml") if page == TUTORIAL)
    (folder / "mine.yaml").write_text(config)
    (folder / "small.yaml").write_text("{extends: mine.yaml, evaluate: null, train: {batch_size: 2}}")
    with chdir(folder):
        yield folder


def test_the_tutorial(folder, capfd):
    printed = []
    for words in (words for page, words in commands() if page == TUTORIAL):
        assert status_of(in_fewer_steps(words)) == 0
        printed.append("".join(capfd.readouterr()))
    planned, explained, ran, filled, classified, over_file, pulled, longer, embedded, found = printed
    assert "parameters" in planned
    assert "kept" in explained
    assert all(word in ran for word in ("documents read", "unigram loss", "topic", "Model: ", "Report: "))
    assert "[MASK]" not in filled and filled.strip()
    assert re.search(r"\b[01]\b", classified)
    assert longer.count("already in the store") == 3
    assert "10 documents" in over_file and "topic-model" in pulled and "25 documents" in embedded
    assert len(re.findall(r"^0\.\d+  \w+\.txt, characters", found, re.MULTILINE)) == 5


@pytest.mark.parametrize(
    "words",
    [words for page, words in commands() if page not in (TUTORIAL, README) and words[0] != "doctor"],
    ids=" ".join,
)
@pytest.mark.slow
def test_a_command_of_another_page(folder, capfd, words):
    if not (folder / "store/runs/mine").exists():
        status_of(in_fewer_steps(["run", "mine.yaml"]))
    for pattern, stand_in in STAND_INS.items():
        words = [match.expand(stand_in) if (match := re.fullmatch(pattern, word)) else word for word in words]
    if words[0] == "search" and not (folder / words[2]).exists():
        status_of(["predict", words[1], "--task", "search", "--input", "text/first.txt", "--output", words[2]])
    shutil.rmtree(folder / "model", ignore_errors=True)
    assert status_of(in_fewer_steps([*words, *ADDED.get(words[0], [])])) == 0
    assert capfd.readouterr().out.strip()
