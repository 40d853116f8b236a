"""Folders and archives: which of their files are read, and how a document is traced back to one."""

import gzip

import pytest

from orchestrator.config.schema import Config
from orchestrator.corpus.steps import source_steps
from orchestrator.errors import InputError
from orchestrator.pipeline.fingerprints import record_of
from orchestrator.store.inputs import InputFile, choose_files
from tests.corpus.sources.helpers import (
    arrow,
    configure,
    extract,
    extract_bytes,
    jsonl,
    page,
    parquet,
    sentence,
    tarred,
    write_files,
    zipped,
)

ARTICLES = {
    "License plates.txt": b"Plates.",
    "news/Notice.txt": b"A notice.",
    "news/readme-first-novel.txt": b"A novel.",
}
BESIDE = [
    "README.md",
    "news/Readme.nl.txt",
    "LICENSE-MIT",
    "run.yaml",
    "SHA256SUMS",
    "notes.txt~",
    "__MACOSX/a",
    ".git/HEAD",
]
CLUTTER = dict.fromkeys(BESIDE, b"Not data.")


def test_a_folder_gives_only_its_data(tmp_path):
    others = ["old/runs/a/lock.json", "old/corpus/x/stats.json", "venv/pyvenv.cfg", "venv/lib/a.py", "tasks/dev.tsv"]
    write_files(tmp_path, ARTICLES | CLUTTER | dict.fromkeys(others, b"Not data."))
    assert [row["id"] for row in extract(tmp_path / "news").rows] == ["Notice.txt", "readme-first-novel.txt"]

    task = {"kind": "classification", "test": f"{tmp_path}/tasks/*.tsv"}
    config = Config.model_validate({"corpus": {"sources": [str(tmp_path)]}, "evaluate": {"tasks": {"mood": task}}})
    (step,) = source_steps(config)
    assert [file.name for file in step.find_inputs()] == list(ARTICLES)
    (note,) = step.notes
    for words in ("README.md and 1 more (a README)", "(in a store)", "dev.tsv (used by evaluate.tasks.mood.test.path)"):
        assert words in note


def test_a_file_that_is_asked_for_is_read(tmp_path):
    write_files(tmp_path, CLUTTER)
    for pattern in ("README.md", "*.yaml", "**/README.md"):
        assert extract(tmp_path / pattern).texts == ["Not data."]
    with pytest.raises(InputError, match=r"holds no data, only Readme\.nl\.txt \(a README\)"):
        extract(tmp_path / "news")


def test_files_on_the_hub_are_named_without_their_commit():
    found = [InputFile(f"hf://datasets/a/b@{'0' * 40}/{name}", 1, name) for name in ("README.md", "a.txt", "b/c.txt")]
    for pattern in ("hf://datasets/a/b", "hf://datasets/a/b@main/**"):
        assert [file.name for file in choose_files(pattern, found).files] == ["a.txt", "b/c.txt"]
    assert choose_files("hf://datasets/a/b/README.md", found[:1]).files == found[:1]


def test_a_name_enters_the_fingerprint_only_where_it_reaches_the_ids(tmp_path):
    def fingerprint(folder, name, pattern=""):
        write_files(tmp_path / folder, {name: jsonl(["Words."])})
        (step,) = source_steps(configure(str(tmp_path / folder / pattern)))
        return record_of(step, [], step.find_inputs(), 1)["fingerprint"]

    assert fingerprint("a", "one.txt") == fingerprint("b", "one.txt") != fingerprint("c", "two.txt")
    assert fingerprint("d", "one.jsonl") == fingerprint("e", "two.jsonl") == fingerprint("f", "x.txt", "x.txt")


def test_a_saved_data_set_gives_its_training_split(tmp_path):
    files = {"dataset_dict.json": b'{"splits": ["train", "test"]}'}
    for split in ("train", "test"):
        files |= {f"{split}/{name}.json": b'{\n "a": 1\n}' for name in ("state", "dataset_info")}
        files |= {f"{split}/{name}.arrow": arrow({"text": [split]}) for name in ("data-00000-of-00001", "cache-0a1b")}
    write_files(tmp_path, files)
    assert extract(tmp_path).texts == extract_bytes(zipped(files)).texts == ["train"]
    assert extract(tmp_path / "test").texts == ["test"]


@pytest.mark.parametrize(
    "pack", [zipped, tarred, lambda files: gzip.compress(tarred(files))], ids=["zip", "tar", "tgz"]
)
def test_an_archive_is_read_like_a_folder(pack, tmp_path):
    files = {
        "./a/one.txt": "Één.".encode("utf-16"),
        "/b/page.html": page(sentence(1)),
        "c.jsonl.gz": gzip.compress(b'{"id": "n1", "text": "Two."}\n'),
        "d.parquet": parquet({"id": ["n2"], "text": ["Three."]}),
        "e.zip": zipped({"inner.txt": b"Four.\n\nFive."}),
    }
    write_files(tmp_path, {"all": pack(dict(sorted((files | CLUTTER).items())))})
    result = extract({"path": str(tmp_path), "split": "blank_line"})
    assert [(row["id"], row["text"], row["web"]) for row in result.rows] == [
        ("all/a/one.txt", "Één.", False),
        ("all/b/page.html", sentence(1), True),
        ("n1", "Two.", False),
        ("n2", "Three.", False),
        ("all/e.zip/inner.txt", "Four.", False),
        ("all/e.zip/inner.txt#2", "Five.", False),
    ]
    assert result.dropped == {"passed_over": len(CLUTTER)}


def test_a_fault_in_an_archive_names_the_file_inside():
    with pytest.raises(InputError, match=r"set/a\.csv: there is no field 'text'"):
        extract_bytes(zipped({"set/a.csv": b"id,body\n1,x\n"}))
    with pytest.raises(InputError, match=r"a\.jsonl, line 2: it is not valid JSON"):
        extract_bytes(tarred({"a.jsonl": jsonl(["x"]) + b"{oops\n"}), {"max_damaged_share": 0})
    with pytest.raises(InputError, match="more than 3 deep"):
        extract_bytes(zipped({"a": zipped({"b": zipped({"c": zipped({"d": b"Words."})})})}))
