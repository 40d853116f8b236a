"""How well a language is picked from a mix with its neighbour, given 200 kB of it and nothing of the neighbour.

    python -m benchmarks.corpus_detectors [FOLDER]

The text is LibreOffice's messages as its translators wrote them. FOLDER has a folder of .mo files for each language; by
default they are fetched with `apt-get download`. A document is about 600 characters of messages that follow each other.
"""

import gettext
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

from orchestrator.config.schema import Config
from orchestrator.corpus.steps import corpus_step
from tests.support.jobs import build

PAIRS = (("ast", "es"), ("szl", "pl"), ("af", "nl"), ("oc", "ca"), ("nn", "nb"))
SAMPLE_BYTES = 200_000


def fetch(scratch):
    packages = [f"libreoffice-l10n-{code}" for pair in PAIRS for code in pair]
    subprocess.run(["apt-get", "download", "-qq", *packages], cwd=scratch, check=True)
    for package in Path(scratch).glob("*.deb"):
        subprocess.run(["dpkg", "-x", package, scratch], check=True)
    return Path(scratch, "usr/lib/libreoffice/program/resource")


def documents(folder):
    messages = {}
    for path in sorted(folder.rglob("*.mo")):
        with path.open("rb") as file:
            catalog = gettext.GNUTranslations(file)._catalog
        for key, text in catalog.items():
            if isinstance(key, str) and key and len(text.split()) >= 4 and not key.endswith(text):
                messages[" ".join(text.replace("~", "").replace("_", "").split())] = None
    found = [""]
    for message in messages:
        if len(found[-1]) >= 600:
            found.append("")
        found[-1] += f"{message}\n"
    return found[:-1]


def picked(code, sample, own, other):
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "sample.txt").write_text("".join(sample))
        records = [{"text": text, "url": url} for url, texts in (("own", own), ("other", other)) for text in texts]
        Path(scratch, "mix.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        corpus = {"sources": [f"{scratch}/mix.jsonl"], "languages": [code], "dedup": []}
        config = Config.model_validate({"corpus": corpus | {"language_samples": {code: f"{scratch}/sample.txt"}}})
        urls = pq.read_table(f"{build(corpus_step(config), config, scratch).url}/documents")["url"].to_pylist()
    return urls.count("own") / len(urls), urls.count("own") / len(own)


def main(folder):
    print("| Language | Neighbour | Sample, kB | Documents | Of the neighbour | Precision | Recall |")
    for code, neighbour in PAIRS:
        own, other, sample = documents(folder / code), documents(folder / neighbour), []
        while len("".join(sample).encode()) < SAMPLE_BYTES and len(sample) < 2 * len(own):
            sample.append(own.pop(0))
        for ours, theirs in ((own, other[-len(own) :]), (own[:: len(own) // 30], other)):
            precision, recall = picked(code, sample, ours, theirs)
            sizes = f"{len(''.join(sample).encode()) // 1000} | {len(ours)} | {len(theirs)}"
            print(f"| {code} | {neighbour} | {sizes} | {precision:.1%} | {recall:.1%} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as downloads:
        main(Path(sys.argv[1]) if sys.argv[1:] else fetch(downloads))
