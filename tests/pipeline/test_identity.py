"""What is built again, and what is not."""

import dataclasses
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import orchestrator
from orchestrator.errors import InputError, OrchestratorError
from orchestrator.pipeline import graph
from orchestrator.pipeline.forecast import forecast
from orchestrator.pipeline.planning import make_plan, remarks_on
from orchestrator.steps.step import Lock
from orchestrator.store import lease
from orchestrator.store.folder import Folder
from tests.support import faults
from tests.support.jobs import InProcess
from tests.support.training import execute

CONFIG = """
store: store
corpus: {sources: [{path: "data/*.jsonl"}], filters: [], dedup: [exact]}
tokenizer: {vocab_size: 300}
model: {size: tiny, config: {hidden_size: 16}}
train: {steps: 4, batch_size: 2, sequence_length: 16, precision: fp32, max_restarts: 0}
checkpoint: {every_steps: 2}
"""
ALL = ["extract-0", "corpus", "tokenizer", "tokens", "train", "export"]
AFTER_TOKENS = ["train", "export", "report"]
WORDS = "the quick brown fox jumps over lazy dogs while seven wizards box and vex a jolly knight".split()  # noqa: SIM905


def add_text(folder, name="a", shift=0):
    lines = (" ".join(WORDS[(row * place + shift) % 17] for place in range(row + 5)) for row in range(40))
    (folder / "data").mkdir(parents=True, exist_ok=True)
    (folder / "data" / f"{name}.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))


@pytest.fixture
def project(tmp_path):
    add_text(tmp_path / "project")
    (tmp_path / "project" / "c.yaml").write_text(CONFIG)
    return tmp_path / "project"


def load(project, *overrides):
    return orchestrator.load(project / "c.yaml", overrides)


def fingerprints(project, *overrides):
    return {name: step.fingerprint for name, step in make_plan(load(project, *overrides)).steps.items()}


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*")}


def test_golden_fingerprints(project):
    """If this fails, stored work would be built again. Raise the step's version, so that runs keep theirs."""
    found = fingerprints(project, "corpus.filters=[fineweb]", "corpus.dedup=[exact, minhash]")
    del found["report"]  # It is made in a moment.
    assert found == {
        "extract-0": "970f136abef7cbbe9cb6",
        "corpus": "d8b00c39e8697e03a397",
        "tokenizer": "b04aa5416f896965751e",
        "tokens": "93c27dff51e248d26798",
        "train": "a5d111901fe9b2019126",
        "export": "fc9b4e50f7910171e3e7",
    }


@pytest.mark.parametrize(
    ("override", "first_changed"),
    [
        ("corpus.extractor=precise", "extract-0"),
        ("corpus.sources.0.text_field=body", "extract-0"),
        ("corpus.filters=[gopher]", "corpus"),
        ("corpus.languages=[en]", "corpus"),
        ("corpus.dedup=[]", "corpus"),
        ("tokenizer.vocab_size=301", "tokenizer"),
        ("tokens.validation_share=0.2", "tokens"),
        ("corpus.sources.0.weight=2", "train"),
        ("seed=1", "train"),
        ("train.learning_rate=1e-3", "train"),
        ("train.batch_size=3", "train"),
        ("model.dropout=0.2", "train"),
        ("objective.unit=word", "train"),
        ("objective.input_format=full_sentences", "train"),
        ("objective.masked_share=0.7", "train"),
        ("train.phases=[{share: 1, length_share: 0.5}]", "train"),
        ("objective.kind=mlm", None),
        ("reasons={seed: No reason.}", None),
        ("train.learning_rate=0.0001", None),
        ("name=other", None),
        ("store=elsewhere", None),
        ("corpus.workers=7", None),
        ("train={workers: 4, zero_stage: 3, precision: bf16, micro_batch_size: 1, log_every: 3, offload: all}", None),
        ("checkpoint={every_steps: 7, keep: 1}", None),
    ],
)
def test_a_setting_changes_its_own_step_and_those_after_it(project, override, first_changed):
    before, after = fingerprints(project), fingerprints(project, override)
    changed = [name for name in ALL if before[name] != after[name]]
    assert changed == (ALL[ALL.index(first_changed) :] if first_changed else [])


@pytest.mark.parametrize(
    ("source", "name", "fingerprint"),
    [
        ("{commoncrawl: CC-MAIN-2024-22, max_files: 3, keep_warc: true}", "commoncrawl-0", "9daf74decbc09aec3258"),
        ("{crawl: {seeds: ['https://example.org/']}}", "crawl-0", "7567d27843092af3f024"),
    ],
)
def test_what_the_first_release_fetched_is_never_fetched_again(project, source, name, fingerprint):
    assert fingerprints(project, f"corpus.sources=[{source}]", "corpus.languages=[nl]")[name] == fingerprint


def test_content_identifies_a_file_and_neither_place_nor_time_does(project, tmp_path):
    before = fingerprints(project)
    moved = project.rename(tmp_path / "moved")
    os.utime(moved / "data" / "a.jsonl", (0, 0))
    assert fingerprints(moved) == before
    add_text(moved, shift=1)
    assert set(fingerprints(moved).values()).isdisjoint(before.values())


def test_a_second_run_does_nothing_even_in_a_moved_store(project, tmp_path):
    first = execute(load(project))
    assert [stage["cached"] for stage in first.stages.values()] == [False] * 6
    files = snapshot(project / "store")
    assert all(stage["cached"] for stage in execute(load(project), compute="no cluster").stages.values())
    assert snapshot(project / "store") == files

    moved = project.rename(tmp_path / "moved")
    shutil.rmtree(moved / "store" / "extract")  # Raw text may be thrown away once the corpus is built.
    changed = load(moved, "train.learning_rate=1e-3")
    reasons = {stage: entry["reason"] for stage, entry in forecast(changed)["stages"].items() if not entry["cached"]}
    assert reasons == dict.fromkeys(AFTER_TOKENS, "train.learning_rate changed from 0.0001 to 0.001")
    assert [name for name, stage in execute(changed).stages.items() if not stage["cached"]] == AFTER_TOKENS


def test_a_new_filter_reads_no_source_again_and_a_new_file_is_named(project):
    execute(load(project), until="corpus")
    assert [planned.step.name for planned in make_plan(load(project, "corpus.dedup=[]"), "corpus").missing] == [
        "corpus"
    ]
    add_text(project, "b", shift=1)
    assert make_plan(load(project)).causes("corpus") == [f"{project}/data/b.jsonl is new or has changed"]


@pytest.fixture
def cut_off(project):
    with pytest.raises(OrchestratorError, match="-9"):
        execute(load(project), compute=faults.at_step(3, faults.kill))
    return project


@pytest.mark.parametrize(
    "change", [lambda project: add_text(project, "b", 1), lambda project: shutil.rmtree(project / "data")]
)
def test_an_unfinished_run_resumes_whatever_happened_to_its_sources(cut_off, change):
    change(cut_off)
    execute(load(cut_off), until="corpus")
    resumed = execute(load(cut_off), until="train")
    assert resumed.stages["train"]["resumed_from"] == 2
    assert sum("goes on with the text that it began with" in note for note in resumed.notes) == 1


def test_a_resume_says_nothing_of_sources_that_are_as_they_were(cut_off):
    assert not list(remarks_on(make_plan(load(cut_off))))


def test_an_unfinished_run_needs_neither_its_sources_nor_their_raw_text(cut_off):
    for folder in ("data", "store/extract"):
        shutil.rmtree(cut_off / folder)
    assert [planned.step.name for planned in make_plan(load(cut_off)).missing] == AFTER_TOKENS
    with pytest.raises(InputError, match="no file matches"):
        make_plan(load(cut_off, "corpus.dedup=[]"))


def test_moving_one_source_leaves_another_pinned(project):
    add_text(project / "here", shift=2)
    sources = "corpus.sources=[{0}/data, {0}/{1}/data]"
    with pytest.raises(OrchestratorError, match="-9"):
        execute(load(project, sources.format(project, "here")), compute=faults.at_step(3, faults.kill))
    add_text(project, "b", shift=1)
    (project / "here").rename(project / "there")
    assert make_plan(load(project, sources.format(project, "there"))).causes("train") == []


def test_no_secret_reaches_the_store(project):
    execute(load(project, "train.deepspeed={comet: {api_key: hunter2}}"), until="corpus")
    assert "comet" in (project / "store/runs/c/lock.json").read_text()
    assert not any(b"hunter2" in path.read_bytes() for path in (project / "store").rglob("*") if path.is_file())


def test_an_unfinished_run_resumes_whatever_happened_to_our_versions(cut_off, monkeypatch):
    def newer(make):
        return lambda *arguments: dataclasses.replace(make(*arguments), version=99)

    for name in ("corpus_step", "tokens_step", "train_step"):
        monkeypatch.setattr(graph, name, newer(getattr(graph, name)))
    assert execute(load(cut_off), until="train").stages["train"]["resumed_from"] == 2
    assert make_plan(load(cut_off)).causes("corpus") == []
    assert make_plan(load(cut_off), restart=True).causes("corpus") == ["this release builds corpus differently"]


def test_pointing_an_unfinished_run_at_other_text_is_a_change_and_at_the_same_text_is_none(cut_off):
    add_text(cut_off / "other", shift=1)
    with pytest.raises(InputError, match=r"other/data/a\.jsonl is new or has changed"):
        execute(load(cut_off, f"corpus.sources.0.path={cut_off}/other/data"))
    shutil.copytree(cut_off / "data", cut_off / "copy")
    resumed = execute(load(cut_off, f"corpus.sources.0.path={cut_off}/copy"), until="train")
    assert resumed.stages["train"]["resumed_from"] == 2


def test_after_bad_input_the_mended_source_is_read(project):
    config = load(project, "tokenizer.vocab_size=5000")
    with pytest.raises(InputError, match=r"vocab_size=5000: tokenizer\.vocab_size: 5000 is more than the text allows"):
        execute(config)
    add_text(project, "b", shift=1)
    assert "extract-0" in [planned.step.name for planned in make_plan(config).missing]


def test_finished_stages_can_be_used_from_another_store(project, tmp_path):
    built = execute(load(project), until="tokenizer").stages
    origins = [f"{stage}.from={built[stage]['url']}" for stage in ("corpus", "tokenizer")]
    borrowing = execute(load(project, *origins, f"store={tmp_path}/second"), until="tokens")
    assert [stage["cached"] for stage in borrowing.stages.values()] == [True, True, False]
    assert borrowing.stages["tokens"]["url"] == f"{tmp_path}/second/tokens/{fingerprints(project)['tokens']}"
    with pytest.raises(InputError, match=r"corpus\.from: .* holds no finished corpus"):
        make_plan(load(project, f"corpus.from={built['tokenizer']['url']}"))


def test_two_runs_that_want_a_stage_at_once_build_it_once(project, any_store):
    def run(name):
        return execute(load(project, f"name={name}", f"store={any_store}"), until="corpus")

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, "ab")
    assert first.stages["corpus"]["url"] == second.stages["corpus"]["url"]
    assert [len(Folder(f"{any_store}/leases/{kind}").subfolders()) for kind in ("extract", "corpus")] == [1, 1]
    assert all(file.read() for file in first.result("corpus").files.values())
    assert not any(name.startswith("work/") for name in Folder(first.stages["corpus"]["url"]).names())


def test_a_second_driver_for_the_same_run_is_refused(project):
    config = load(project)
    with (
        lease.hold(Folder(config.run_url) / "leases", print, expiry=1),
        pytest.raises(InputError, match="already being"),
    ):
        execute(config)


def test_more_workers_than_the_cluster_has_is_refused_before_any_work(project):
    with pytest.raises(InputError, match=r"train\.workers: asks for 3 workers.* the cluster has 2"):
        execute(load(project, "train.workers=3"), compute=InProcess(ranks=2))
    assert not (project / "store" / "extract").exists()


def test_a_lock_from_a_later_release_is_refused(project):
    Folder(load(project).run_url).write_json("lock.json", {"format": 2})
    with pytest.raises(InputError, match="upgrade orchestrator"):
        Lock.read(load(project).run_url)


def test_a_sample_of_a_source_is_not_what_gets_held_out(project):
    lines = (json.dumps({"text": f"{' '.join(WORDS[: row % 17])} number {row}"}) + "\n" for row in range(2000))
    (project / "data" / "a.jsonl").write_text("".join(lines))
    config = load(project, "corpus.sources.0.sample=0.2", "tokens.validation_share=0.2")
    documents = execute(config, until="tokens").result("tokens").summary["documents"]
    assert documents["validation"] / sum(documents.values()) == pytest.approx(0.2, abs=0.07)
