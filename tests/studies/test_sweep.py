import json
import shutil
import threading
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import pytest

from orchestrator.errors import InputError, StoppedError
from orchestrator.models.building import BUILDING
from orchestrator.steps.job import Progress
from orchestrator.studies.analysis import analyse
from orchestrator.studies.design import load_study
from orchestrator.studies.sweep import Sweep, forecast_study
from tests.support.jobs import InProcess


class Counting(InProcess):
    """Counts the trainings, and the most that were under way at once."""

    def __init__(self, ranks=2, stop_after=None):
        super().__init__(ranks)
        self.started = self.running = self.most = 0
        self.stop_after, self.guard, self.worker = stop_after, threading.Lock(), BUILDING

    def map(self, *arguments):
        with self.worker:  # On a cluster these are processes apart. `from_pretrained` is not safe in threads.
            return list(super().map(*arguments))

    def call(self, *arguments):
        with self.worker:
            return super().call(*arguments)

    def run_ranks(self, *arguments):
        with self.guard:
            if self.started == self.stop_after:
                raise StoppedError("stopped")
            self.started, self.running = self.started + 1, self.running + 1
            self.most = max(self.most, self.running)
        try:
            super().run_ranks(*arguments)
        finally:
            with self.guard:
                self.running -= 1


def study_of(workshop, folder, text, *overrides):
    (folder / "trial.yaml").write_text(f"base: {workshop.file}\n{text}")
    return load_study(str(folder / "trial.yaml"), [f"store={folder}/store", *overrides])


def sweep(study, compute):
    invocation = Sweep(study)
    result = invocation.execute(Progress(), cluster=lambda: nullcontext(compute))
    return invocation, result, json.loads(Path(result["report"], "report.json").read_text())


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*")}


@pytest.mark.slow
def test_a_grid_shares_its_data_resumes_finds_a_planted_effect_and_then_does_nothing(workshop, tmp_path):
    factors = "vary: {train.learning_rate: [1e-2, 1e-6], objective.masking: [static, dynamic]}\nseeds: [0, 1, 2]"
    study = study_of(workshop, tmp_path, factors, "train.steps=6")
    to_build = {stage: entry["to_build"] for stage, entry in forecast_study(study)["stages"].items()}
    assert (to_build["corpus"], to_build["tokenizer"], to_build["tokens"], to_build["train"]) == (1, 1, 1, 12)

    with pytest.raises(StoppedError):
        sweep(study, Counting(ranks=1, stop_after=4))
    partial = analyse(study.address)
    assert not partial["finished"]
    assert partial["metrics"]["held_out_loss"]["effects"][0]["verdict"] == "too few seeds to tell"

    compute = Counting()
    _, result, report = sweep(study, compute)
    assert (compute.started, compute.most) == (8, 2)
    built = Counter(path.parts[-3] for path in Path(study.store).glob("*/*/manifest.json"))
    assert [built[kind] for kind in ("corpus", "tokenizer", "tokens", "train")] == [1, 1, 1, 12]
    assert len(result["runs"]) == 12
    assert all(Path(run, "lock.json").exists() for run in result["runs"])
    verdicts = [effect["verdict"] for effect in report["metrics"]["held_out_loss"]["effects"]]
    # Within one epoch, static masks are dynamic ones.
    assert verdicts == ["worse", "no detectable difference", "no detectable difference"]

    before = snapshot(study.store)
    assert sweep(study, "no cluster")[1] == result
    assert snapshot(study.store) == before


def test_other_corpora_share_the_tokenizer_and_the_held_out_text_and_a_failed_arm_stops_no_other(workshop, tmp_path):
    text = """
seeds: [0]
variants:
  all: {}
  broken: {corpus.languages: [ko]}
  half: {corpus.sources.*.sample: 0.5}
"""
    study = study_of(workshop, tmp_path, text, "train.steps=1", "train.learning_rate=1e-9")
    invocation, result, report = sweep(study, Counting())
    assert len(list(Path(study.store).glob("tokenizer/*"))) == 1
    whole, broken, half = report["runs"]
    assert half["corpus_bytes"] < 0.7 * whole["corpus_bytes"]
    # Neither has learnt anything, so only the same weights on the same text under the same masks agree so closely.
    assert half["scores"]["held_out_loss"] == pytest.approx(whole["scores"]["held_out_loss"], abs=1e-5)
    assert list(result["failed"]) == [result["runs"][1]]
    assert "no document that is left is known to be in ko" in broken["error"]
    with pytest.raises(InputError, match="1 of 3 runs failed"):
        invocation.raise_failures()


def test_decoders_with_different_tokenizers_compare_in_bits_per_byte_on_the_same_text(workshop, tmp_path):
    import torch
    import transformers

    held_out = "The function returns a list of names, or raises an error."
    (tmp_path / "held.txt").write_text(held_out)
    text = "seeds: [0]\nheld_out: [held.txt]\nvary: {tokenizer.kind: [bpe, byte_bpe]}"
    study = study_of(workshop, tmp_path, text, "model.architecture=gpt2", "train={steps: 2, sequence_length: 64}")
    invocation, _, report = sweep(study, Counting())
    assert report["metric"] == "bits_per_byte"
    for arm, run in zip(invocation.arms, report["runs"], strict=True):
        export = arm.run.plan.steps["export"].url
        ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(export)(f"[SEP]{held_out}[SEP]").input_ids])
        loss = transformers.AutoModelForCausalLM.from_pretrained(export)(ids, labels=ids).loss.item()
        bits = loss * (ids.shape[1] - 1) / torch.tensor(2.0).log().item()
        assert run["scores"]["bits_per_byte"] == pytest.approx(bits / len(held_out), rel=1e-4)


def test_the_job_for_the_data_succeeds_while_any_arm_can_go_on(workshop, tmp_path):
    study = study_of(workshop, tmp_path, "seeds: [0]\nvariants: {all: {}, broken: {corpus.languages: [ko]}}")
    invocation = Sweep(study, data_only=True)
    assert len(invocation.execute(Progress(), lambda: nullcontext(Counting()))["failed"]) == 1
    invocation.raise_failures()


def test_a_file_that_appears_meanwhile_reaches_no_arm(workshop, tmp_path):
    (new := tmp_path / "texts/new.txt").parent.mkdir()
    shutil.copy(workshop.prepared.result("corpus").files_under("documents/")[0].url, new.parent)
    text = "seeds: [0]\nvary: {corpus.sources.0.sample: [1, 0.9]}"
    study = study_of(workshop, tmp_path, text, f"corpus.sources=[{new.parent}]", "train.steps=1")

    class Adding(Counting):
        def map(self, *arguments):
            new.write_text("A new text.")
            return super().map(*arguments)

    with pytest.raises(StoppedError):
        sweep(study, Adding(ranks=1, stop_after=1))
    with pytest.raises(InputError, match="arms would get different corpora"):
        sweep(study, Counting())
    new.unlink()
    assert sweep(study, Adding(ranks=1))[2]["finished"]
    manifests = [json.loads(path.read_text()) for path in Path(study.store).glob("extract/*/manifest.json")]
    assert [len(manifest["inputs"]) for manifest in manifests] == [1, 1]
    assert len(list(Path(study.store).glob("tokenizer/*"))) == 1


def test_a_study_with_no_held_out_document_trains_nothing(workshop, tmp_path):
    study = study_of(workshop, tmp_path, "vary: {train.sequence_length: [16, 32]}", "tokens.validation_share=1e-9")
    with pytest.raises(InputError, match="no document is held out"):
        sweep(study, Counting(stop_after=0))
