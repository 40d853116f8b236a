"""Runs the real pipeline on a small text, with its ranks on gloo and no Ray."""

import shutil
import uuid
from contextlib import nullcontext
from pathlib import Path

import orchestrator
from orchestrator.pipeline.running import Run
from orchestrator.steps.job import Progress
from orchestrator.steps.step import Result
from orchestrator.store.folder import Folder
from orchestrator.training.metrics import read_metrics
from tests.support.jobs import InProcess

SMALL = """
corpus:
  sources: [{docstrings: [rich, pydantic]}]
  filters: []
  dedup: []
tokenizer: {vocab_size: 600}
tokens: {validation_share: 0.05}
model:
  architecture: bert
  size: tiny
  dropout: 0
  config: {hidden_size: 32}
train:
  steps: 20
  batch_size: 8
  sequence_length: 32
  learning_rate: 2e-3
  precision: fp32
  log_every: 1
  validation_sequences: 16
  max_restarts: 0
  # Or else ZeRO 3 would leave the tensors of a model this small whole.
  deepspeed: {zero_optimization: {stage3_param_persistence_threshold: 0}}
"""


class Notes(Progress):
    def __init__(self):
        self.notes = []

    def note(self, message):
        self.notes.append(message)


class Outcome:
    def __init__(self, config, report, notes):
        self.config, self.report, self.notes = config, report, notes
        self.stages = report["stages"]

    def result(self, stage):
        return Result.open(self.stages[stage]["url"])

    @property
    def training(self):
        return Folder(self.stages["train"]["url"])

    def column(self, key):
        return [line.get(key) for line in read_metrics(self.training)]


def execute(config, until=None, restart=False, compute=None, repair=False):
    progress = Notes()
    report = Run(config, until, restart, repair).execute(progress, cluster=lambda: nullcontext(compute or InProcess()))
    return Outcome(config, report, progress.notes)


class Workshop:
    def __init__(self, folder, text=SMALL):
        self.folder = Path(folder)
        self.file = self.folder / "small.yaml"
        self.file.write_text(text)
        self._prepared = self.folder / "prepared"
        self.prepared = execute(orchestrator.load(self.file, {"store": self._prepared}), until="tokens")

    def new_store(self, like=None):
        """Layouts share a fingerprint, so each training that should really run needs a store of its own."""
        store = self.folder / uuid.uuid4().hex[:8]
        shutil.copytree(like or self._prepared, store)
        if not like:
            shutil.rmtree(store / "runs")
        return store

    def config(self, *overrides, store=None):
        return orchestrator.load(self.file, [f"store={store or self.new_store()}", *overrides])

    def train(self, *overrides, store=None, until="train", **options):
        return execute(self.config(*overrides, store=store), until, **options)
