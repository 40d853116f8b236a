"""The README's config and every shipped example run as they are written, shrunk and pointed here by overrides alone."""

import gzip
import itertools
import json
import re
import shutil
from contextlib import chdir

import pytest

from orchestrator.config.loading import shipped_configs
from tests.corpus.sources.crawler.helpers import html
from tests.corpus.sources.helpers import response
from tests.corpus.sources.web import Site
from tests.docs.pages import ROOT, blocks, commands
from tests.support.cli import status_of
from tests.support.hub import hub_model
from tests.support.shared import shared_data

README = ROOT / "README.md"
EXAMPLES = [name for name, path in shipped_configs().items() if "examples" in path.parts]
PUBLISHED = "sentence-transformers/all-MiniLM-L6-v2"

FEW_STEPS = ["store=store", "train={steps: 2, batch_size: 4, sequence_length: 32, workers: 1}"]
TINY = ["model.size=tiny", "tokenizer.vocab_size=1000"]
MIRROR = ["corpus.sources.0.base_url=mirror"]


def few_examples(task):
    return [f"evaluate.tasks.{task}={{train_limit: 16, limit: 8, epochs: 1}}"]


def texts(name, count):
    with gzip.open(shared_data(f"corpus/{name}.jsonl.gz"), "rt") as lines:
        return [json.loads(line)["text"][:6000] for line in itertools.islice(lines, count)]


def page_of(text, *links):
    return html(*links, text="</p><p>".join(text.replace("<", "").splitlines()))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The files that the configs ask their reader to bring, and a small Common Crawl."""
    folder = tmp_path_factory.mktemp("examples")
    dutch, crawl = texts("nl-europarl", 60), "crawl-data/CC-MAIN-2024-22"
    pages = [response(page_of(text), url=f"http://example.org/{number}") for number, text in enumerate(dutch[:40])]
    files = {
        "dutch.yaml": next(text for page, text in blocks("yaml") if page == README).encode(),
        f"mirror/{crawl}/warc.paths.gz": gzip.compress(f"{crawl}/00000.warc.gz\n".encode()),
        f"mirror/{crawl}/00000.warc.gz": b"".join(map(gzip.compress, pages)),
        **{f"books/{number}.txt": text.encode() for number, text in enumerate(dutch[40:])},
        "abstracts/a.jsonl.gz": gzip.compress(
            "\n".join(json.dumps({"text": text}) for text in texts("en-biomedical", 40)).encode()
        ),
    }
    tasks = {"ned.train": "conll2002-nl/ned.train", "ned.testa": "conll2002-nl/ned.testa"}
    for name, source in (tasks | {name: name for name in ("ncbi-disease/train.tsv", "ncbi-disease/test.tsv")}).items():
        files[name] = gzip.decompress(shared_data(f"tasks/{source}.gz").read_bytes())
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    shutil.copytree(ROOT / "cluster", folder / "cluster")
    with chdir(folder):
        yield folder


@pytest.fixture(scope="module")
def site():
    news = texts("en-news-abc", 60)
    server = Site({f"/{n or ''}": page_of(text, f"/{n + 1}", f"/{2 * n + 2}") for n, text in enumerate(news)})
    yield server
    server.close()


def overrides_of(name, site):
    century, teacher = few_examples("century"), hub_model(PUBLISHED)
    small = ["corpus.sources.0.max_bytes=200kB"]
    return {
        "dutch-common-crawl": [*TINY, *MIRROR],
        "own-crawl": [*TINY, f"corpus.sources.0.crawl={{seeds: ['{site.url}/'], allow_private: true, delay: 0}}"],
        "domain-adaptation": [f"model.pretrained={teacher}", f"evaluate.baseline={teacher}", *few_examples("diseases")],
        "small-distilbert": [*small, *century, "objective.teacher=store/runs/teacher"],
        "small-tinybert": [
            *(*small, *century, "model.size=tiny", "objective.teacher=store/runs/teacher"),
            "evaluate.tasks.century.distillation.teacher=store/runs/teacher",
        ],
        "small-reformer": [*small, "evaluate.tasks.held_out.limit=1"],
        "small-kagnet": [*small, "tokenizer.vocab_size=1000", "knowledge.epochs=1"],
    }.get(name, [*small, *century, "tokenizer.vocab_size=1000"])


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.slow
def test_an_example(folder, site, capfd, name):
    overrides = overrides_of(name, site)
    if any("runs/teacher" in override for override in overrides):
        text = "corpus.sources=[{path: 'demo://speeches.jsonl', max_bytes: 200kB}]"
        assert status_of(["run", "bert", "name=teacher", text, *TINY, *FEW_STEPS, "--until", "export"]) == 0
    shutil.copy(shipped_configs()[name], folder)  # Its relative paths then name the reader's files.
    capfd.readouterr()
    assert status_of(["run", f"{name}.yaml", *FEW_STEPS, *overrides]) == 0
    printed = capfd.readouterr().out
    assert all(word in printed for word in ("Training", "Model: ", "Report: "))
    assert ("Scores" in printed) == ("evaluate:" in shipped_configs()[name].read_text())
    assert not re.search(r"\bnan\b", printed)


@pytest.mark.parametrize("words", [words for page, words in commands() if page == README], ids=" ".join)
@pytest.mark.slow
def test_a_command_of_the_readme(folder, capfd, words):
    overrides = [*FEW_STEPS, *TINY, *MIRROR, f"evaluate.baseline={hub_model(PUBLISHED)}", *few_examples("names")]
    assert status_of([*words, *overrides, *["--dry-run"] * (words[0] == "submit")]) == 0
    printed = {"plan": "parameters", "preview": ".html", "run": "baseline", "submit": "#SBATCH"}
    assert printed[words[0]] in capfd.readouterr().out


def test_ci_runs_the_readmes_first_commands_as_they_are_written():
    shown = next(text for page, text in blocks("sh") if page == README)
    first_commands = [line.partition("#")[0].strip() for line in shown.splitlines()]
    assert first_commands == ["make demo", "make test"]
    assert all(
        re.search(rf"^(offline )?{command}$", (ROOT / ".ci/run").read_text(), re.M) for command in first_commands
    )


@pytest.mark.parametrize("name", shipped_configs())
def test_a_shipped_config_names_no_file_outside_its_readers_folder(name):
    assert "../" not in shipped_configs()[name].read_text()
