"""The `export` stage: writes the last checkpoint as a transformers folder, loads it back and checks it."""

from __future__ import annotations

import json
from typing import Any

from orchestrator.checkpoints.catalog import PROBE, checkpoint_folder
from orchestrator.checkpoints.reader import Checkpoint, write_model_folder
from orchestrator.data.shards import SAMPLES
from orchestrator.errors import DamagedError
from orchestrator.export.model_card import CARD, model_card
from orchestrator.export.run_facts import component_named, facts_of
from orchestrator.steps.job import Job
from orchestrator.steps.process import heavy_imports
from orchestrator.steps.step import MANIFEST, Result, Step, StoredRun
from orchestrator.store.folder import Folder, downloaded


def export_step(train: Step, tokens: Step) -> Step:
    return Step(
        name="export",
        stage="export",
        kind="export",
        version=2,
        settings={},
        build="orchestrator.export.steps:build",
        needs=(train, tokens),
    )


def build(job: Job) -> dict[str, Any]:
    summary = job.call("writing and checking", _export, (job.needs["train"], job.needs["tokens"])).value
    if summary["checked"] != "logits":
        job.progress.note(
            "export: the model is too large for one worker, so tensor checksums were compared, not logits"
        )
    job.output.write(CARD, model_card(facts_of(StoredRun.open(job.config.run_url)) | {"export": summary}).encode())
    return summary


def _export(needs: tuple[Result, Result], output: Folder) -> dict[str, Any]:
    with heavy_imports():
        import transformers

        from orchestrator.export import checks
        from orchestrator.models.loading import fits_in_memory, load_export

    train, tokens = needs
    training, facts = Folder(train.url), train.summary
    for group in ("architecture", "objective"):  # A user's component may define the model's class.
        component_named(group, facts.get(group))
    try:
        checkpoint = Checkpoint(checkpoint_folder(training, facts["steps"]))
        write_model_folder(training, checkpoint, output)
    except DamagedError as error:
        remedy = f"Remove {training.url_of(MANIFEST)} and run again, to train on from the checkpoint before"
        raise DamagedError(f"{error}. {remedy}") from None
    samples = json.loads(tokens.files[SAMPLES].read())
    loads = fits_in_memory(facts["parameters"])

    with downloaded(output.written, with_weights=loads) as scratch:
        tokenizer = transformers.AutoTokenizer.from_pretrained(scratch)
        checks.check_ids(tokenizer, samples)
        summary: dict[str, Any] = {"checked": "logits" if loads else "checksums"}
        if loads:
            model = load_export(scratch)
            summary["logit_difference"] = checks.check_logits(model, train.files[PROBE].read(), facts["precision"])
        else:
            checks.check_checksums(checkpoint, output.written)
    return summary
