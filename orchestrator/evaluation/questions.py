"""KagNet's `tokens` stage: its training questions as token ids, with their concepts and paths found on the cluster."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from orchestrator.config.evaluate import Task
from orchestrator.config.schema import Config
from orchestrator.steps.job import WORK, Job
from orchestrator.steps.step import Result, Step
from orchestrator.store.folder import Folder, StoredFile, downloaded
from orchestrator.store.inputs import InputFile, find_files

if TYPE_CHECKING:
    from orchestrator.evaluation.encoding import Framer

_KEY = "objective.questions"
_QUESTIONS_PER_SHARD = 500


def questions_step(config: Config, tokenizer: Step, knowledge: Step) -> Step:
    assert config.train
    source = config.objective.questions
    return Step(
        name="tokens",
        stage="tokens",
        kind="questions",
        version=1,
        settings={"train.sequence_length": config.train.sequence_length},
        build="orchestrator.evaluation.questions:build",
        needs=(tokenizer, knowledge),
        find_inputs=partial(find_files, source, _KEY) if source else list,
        config_key="objective",
    )


def build(job: Job) -> dict[str, Any]:
    from orchestrator.data.shards import FORMAT

    grounder = _Grounder(job.needs["tokenizer"], job.needs["knowledge"], job.step.settings["train.sequence_length"])
    read = job.call("reading questions", grounder.read, job.inputs)
    shards = [(name, file, read.value["options"]) for name, file in read.files.items() if name.startswith(WORK)]
    parts = [task.value for task in job.map("finding paths", grounder, sorted(shards))]
    counts = {"train": sum(part["stop"] for part in parts), "validation": 0}
    return {
        "format": FORMAT,
        "documents": counts,
        "statements_with_a_path": sum(part.pop("joined") for part in parts) / read.value["statements"],
        "parts": {"train": parts, "validation": []},
    }


@dataclass
class _Grounder:
    tokenizer: Result
    knowledge: Result
    length: int

    @cached_property
    def _framer(self) -> Framer:
        import transformers

        from orchestrator.evaluation.encoding import Framer

        with downloaded(self.tokenizer.files) as scratch:
            return Framer(transformers.AutoTokenizer.from_pretrained(scratch), self.length)

    @cached_property
    def _graph(self) -> Any:
        from orchestrator.knowledge.bundle import FILE, Knowledge

        return Knowledge.from_bytes(self.knowledge.files[FILE].read())

    def read(self, files: list[InputFile], output: Folder) -> dict[str, int]:
        from orchestrator.data.shards import SAMPLES
        from orchestrator.errors import InputError
        from orchestrator.evaluation.dataset import read_dataset

        task = Task.choose("multiple_choice", {"test": files[0].url})
        try:
            (examples,) = read_dataset(task, _KEY, {"test": files}).tests.values()
        except InputError as error:
            raise InputError(str(error), _KEY) from None
        questions = [
            (one.texts[0], [" ".join([*one.texts[1:], option]).strip() for option in one.options], one.label)
            for one in examples
        ]
        for start in range(0, len(questions), _QUESTIONS_PER_SHARD):
            output.write_json(f"{WORK}/questions/{start:09d}", questions[start : start + _QUESTIONS_PER_SHARD])
        texts = [text for text, _, _ in questions[:20]]
        pieces = zip(texts, self._framer.pieces(texts), strict=True)
        output.write_json(SAMPLES, [{"text": text, "held_out": False, "ids": ids} for text, ids in pieces])
        counts = [len(options) for _, options, _ in questions]
        return {"options": max(counts), "statements": sum(counts)}

    def __call__(self, task: tuple[str, StoredFile, int], output: Folder) -> dict[str, Any]:
        import json

        import numpy as np
        import safetensors.numpy

        source, file, most = task
        questions, graph, framer = json.loads(file.read()), self._graph, self._framer
        ids = np.full((len(questions), most, self.length), framer.tokenizer.pad_token_id)
        for row, (text, options, _) in enumerate(questions):
            context, *endings = framer.pieces([text, *options])
            for place, ending in enumerate(endings):
                framed = framer.frame(context, ending).ids
                ids[row, place, : len(framed)] = framed
        pairs, paths = graph.paths.of_statements(ids.reshape(-1, self.length), graph.mentions, graph.separator)
        arrays = {
            "input_ids": ids,
            "pairs": pairs.reshape(*ids.shape[:2], *pairs.shape[1:]),
            "paths": paths.reshape(*ids.shape[:2], *paths.shape[1:]),
            "options": np.array([len(options) for _, options, _ in questions]),
            "labels": np.array([label for _, _, label in questions]),
        }
        name = f"train/{source.rpartition('/')[2]}.safetensors"
        output.write(name, safetensors.numpy.save({key: values.astype(np.uint32) for key, values in arrays.items()}))
        joined = int(paths.any((1, 2, 3)).sum())
        return {"name": name, "source": 0, "language": "und", "start": 0, "stop": len(questions), "joined": joined}
