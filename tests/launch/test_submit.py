"""A config that has been made ready for a cluster must mean what it meant on the machine that it came from."""

import json
import shutil

import pytest

import orchestrator
from orchestrator.config.loading import shipped_configs
from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.launch.launcher import JobSpec
from orchestrator.launch.ray import RayLauncher
from orchestrator.launch.slurm import SlurmLauncher
from orchestrator.launch.submit import RunSubmission, load_work, resolved, stage, steps_to_do, work_of
from orchestrator.pipeline.planning import make_plan
from tests.support import command
from tests.support.hub import hub_model
from tests.support.training import Notes, execute

CONFIG = """
corpus:
  sources: [texts, "texts/deep/b [1].jsonl", "texts/**/a*.jsonl"]
  languages: []
  filters: [{word_blocklist: {lists: words.txt}}, {python: "mine:keep"}, {mask_personal_data: {email: null}}]
  dedup: []
"""


def as_the_job_reads_it(values):
    return Config.model_validate(JobSpec.from_json(JobSpec("run", values, "a", "ray").to_json()).config)


def fingerprints(config):
    return {name: planned.fingerprint for name, planned in make_plan(config).steps.items()}


@pytest.fixture
def laptop(tmp_path):
    folder = tmp_path / "lap [top]"
    (folder / "texts" / "deep").mkdir(parents=True)
    for name in ("a.jsonl", "deep/a2.jsonl", "deep/b [1].jsonl"):
        (folder / "texts" / name).write_text(json.dumps({"text": f"The text of {name}, by me@example.org."}))
    (folder / "words.txt").write_text("a2\n")
    (folder / "mine.py").write_text("def keep(document):\n    return 'deep' in document.text\n")
    (folder / "c.yaml").write_text(CONFIG)
    return folder


@pytest.mark.parametrize(
    "arguments",
    [
        *([name] for name, path in shipped_configs().items() if "studies" not in path.parts),
        ["cleaning", "held_out=[test.txt]"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_every_shipped_config_and_a_study_survive_the_journey(arguments):
    work = load_work(arguments[0], arguments[1:], None, False)
    arrived = work_of(JobSpec.from_json(work.job_spec("ray", resolved).to_json()))
    assert arrived.address == work.address
    for before, after in zip(work.configs, arrived.configs, strict=True):
        assert after.model_dump() == before.model_dump()
        assert after.model_fields_set == before.model_fields_set | {"store"}


@pytest.mark.slow
def test_uploads_keep_the_fingerprints_and_need_the_originals_no_more(laptop, any_store):
    config = orchestrator.load(laptop / "c.yaml", {"store": any_store})
    expected, first, second = fingerprints(config), Notes(), Notes()
    values = stage(config, RayLauncher(kind="ray"), first)
    assert stage(config, RayLauncher(kind="ray"), second) == values
    assert (len(first.notes), second.notes) == (5, [])
    shutil.rmtree(laptop)
    arrived = as_the_job_reads_it(values)
    assert fingerprints(arrived) == expected
    assert execute(arrived).result("corpus").summary["documents_out"] == 2


def test_large_inputs_and_those_of_the_cluster_stay_where_they_are(laptop, tmp_path):
    (laptop / "large.txt").write_bytes(b"a" * ((1 << 20) + 1))
    overrides = {"store": tmp_path / "store", "corpus.sources": [str(laptop / "large.txt"), "/cluster/texts"]}
    config, notes = orchestrator.load(laptop / "c.yaml", overrides), Notes()
    with pytest.raises(InputError, match="no file matches /cluster/texts"):
        stage(config, RayLauncher(kind="ray"), Notes())
    profile = RayLauncher(kind="ray", upload_limit="1M", cluster_only=["/cluster"])
    arrived = as_the_job_reads_it(stage(config, profile, notes))
    assert arrived.corpus.sources == config.corpus.sources
    assert "is over the profile's upload_limit" in notes.notes[0]
    assert steps_to_do(RunSubmission(arrived, None, False), profile)[-1].name == "corpus"


def test_more_workers_than_the_profile_holds_are_refused(workshop):
    profile = SlurmLauncher(kind="slurm", gpu={"nodes": 2, "gpus": 4})
    (step,) = steps_to_do(RunSubmission(workshop.config("train.workers=8"), "train", False), profile)
    assert step.name == "train"
    with pytest.raises(InputError, match="asks for 9 workers, but the profile has room for 8"):
        steps_to_do(RunSubmission(workshop.config("train.workers=9"), None, False), profile)


def test_a_model_in_a_local_folder_is_copied_whatever_its_size(workshop, tmp_path, any_store):
    shutil.copytree(workshop.prepared.stages["tokenizer"]["url"], tmp_path / "mine")
    (tmp_path / "mine" / "manifest.json").unlink()
    config = workshop.config(f"tokenizer={{pretrained: {tmp_path}/mine, vocab_size: null}}", store=any_store)
    expected = fingerprints(config)
    arrived = as_the_job_reads_it(stage(config, RayLauncher(kind="ray"), Notes()))
    shutil.rmtree(tmp_path / "mine")
    assert arrived.tokenizer.pretrained.startswith(f"{any_store}/pretrained/")
    assert fingerprints(arrived) == expected


@pytest.mark.slow
def test_a_hub_model_is_found_in_the_store_by_a_node_without_the_hub_or_its_cache(workshop, tmp_path):
    name = hub_model("google-bert/bert-base-cased")
    config = workshop.config(f"tokenizer={{pretrained: {name}, vocab_size: null}}")
    arguments = ("plan", workshop.file, f"store={config.store}", f"tokenizer={{pretrained: {name}, vocab_size: null}}")

    def plan_on_a_node():
        return command.orchestrator(*arguments, "train=null", cwd=tmp_path, env={"HF_HUB_CACHE": str(tmp_path)})

    assert "the Hugging Face hub cannot be reached" in plan_on_a_node().stderr
    assert stage(config, RayLauncher(kind="ray"), Notes())["tokenizer"]["pretrained"] == name
    assert plan_on_a_node().returncode == 0


def test_a_folder_arrives_without_the_files_that_its_source_passes_over(laptop, tmp_path):
    for name in ("README.md", "story.txt", "texts/page.txt"):
        (laptop / name).write_text(f"The text of {name}.")
    overrides = {"store": str(tmp_path / "store"), "corpus.sources": [str(laptop), f"{laptop}/*.md"]}
    config = orchestrator.load(laptop / "c.yaml", overrides)
    arrived = as_the_job_reads_it(stage(config, RayLauncher(kind="ray"), Notes()))
    assert fingerprints(arrived) == fingerprints(config)
