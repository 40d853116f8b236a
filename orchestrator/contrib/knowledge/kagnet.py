"""KagNet's objective, whose examples are questions, and the `tokens` stage that finds their concepts and paths."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np
import safetensors.numpy

from orchestrator.contrib.knowledge import KnowledgeObjective
from orchestrator.contrib.knowledge.graph import FILE, KnowledgeGraph
from orchestrator.plugins import (
    FORMAT,
    SAMPLES,
    WORK,
    Cut,
    Examples,
    FileCache,
    How,
    InputError,
    InputFile,
    Location,
    NeverIgnored,
    PackedSequences,
    Part,
    Step,
    downloaded,
    find_files,
    matrix_weights,
    view_tensors,
)

if TYPE_CHECKING:
    from torch import Tensor

    from orchestrator.plugins import Batch, Config, Folder, Job, Learner, Problems, Result, StoredFile

_KEY = "objective.questions"
_QUESTIONS_PER_SHARD = 500


class Questions(NamedTuple):
    """What a shard of questions holds, and a micro-batch takes. A row of zeros is padding."""

    input_ids: np.ndarray
    """`[question, option, token]`."""
    pairs: np.ndarray
    paths: np.ndarray
    options: np.ndarray
    """How many of its options a question really has."""
    labels: np.ndarray


class QuestionSequences(PackedSequences):
    def rows(self, examples: Examples) -> Any:
        # Every shard has the same shapes, so the first stands in when this rank has no question.
        indices = np.unique(examples.parts).tolist() or [0]
        shards = {index: view_tensors(self._cache.open(self._parts[index].file)) for index in indices}
        return Questions(
            *(
                np.concatenate(
                    [shard[name][examples.numbers[examples.parts == index]] for index, shard in shards.items()]
                )
                for name in Questions._fields
            )
        )


class PathReasoning(KnowledgeObjective):
    """KagNet's (Lin et al. 2019): the right answer among a question's options, from the paths between concepts."""

    reads_corpus, inflected = False, True

    questions: Annotated[Location | None, How, NeverIgnored] = None
    """The multiple-choice questions to train on, in a format that `evaluate` knows by its content."""

    def missing_files(self, config: Config) -> Problems:
        yield from super().missing_files(config)
        if not self.questions:
            yield _KEY, f"is required for '{self.kind}'"

    def steps(self, config: Config, tokenizer: Step) -> list[Step]:
        assert config.train
        (knowledge,) = super().steps(config, tokenizer)
        tokens = Step(
            name="tokens",
            stage="tokens",
            kind="questions",
            version=1,
            settings={"train.sequence_length": config.train.sequence_length},
            build="orchestrator.contrib.knowledge.kagnet:build_questions",
            needs=(tokenizer, knowledge),
            find_inputs=partial(find_files, self.questions, _KEY) if self.questions else list,
            config_key="objective",
        )
        return [knowledge, tokens]

    @property
    def predicted_share(self) -> float:
        return 0.0

    @property
    def reads_pairs(self) -> bool:
        return True

    def model_class(self) -> str:
        return "KagnetForMultipleChoice"

    def cut(self, sequence_length: int) -> Cut:
        return Cut(1)

    def sequences(
        self, parts: Sequence[Part], weights: np.ndarray, length: int, seed: int, cache: FileCache
    ) -> PackedSequences:
        return QuestionSequences(parts, weights, self.cut(length), seed, cache)

    def active_weights(self, learner: Learner) -> float:
        """The encoder's, for one option."""
        return matrix_weights(learner.model.bert)

    def probe(self, input_ids: np.ndarray) -> Batch:
        return {"input_ids": input_ids.reshape(1, 2, -1)}

    def batch(self, rows: Any, validation: bool = False) -> Batch:
        batch = {name: values.astype(np.int64) for name, values in rows._asdict().items()}
        (used,) = (batch["input_ids"] != self.vocabulary.pad).any((0, 1)).nonzero()
        return batch | {"input_ids": batch["input_ids"][..., : used.max(initial=0) + 1].copy()}

    def label_counts(self, batch: Batch) -> dict[str, int]:
        return {"answers": int(np.count_nonzero(batch["options"]))}

    def logits(self, learner: Learner, batch: Mapping[str, Tensor]) -> Tensor:
        return learner.model(batch["input_ids"]).logits[0].float()

    def loss(self, learner: Learner, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        import torch

        logits = learner.model(batch["input_ids"], batch["pairs"], batch["paths"]).logits.float()
        options = batch["options"]
        logits = logits.masked_fill(torch.arange(logits.shape[1], device=logits.device) >= options[:, None], -torch.inf)
        real = options > 0
        return {"answers": torch.nn.functional.cross_entropy(logits[real], batch["labels"][real], reduction="sum")}


def build_questions(job: Job) -> dict[str, Any]:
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
    def _builder(self) -> Any:
        import transformers

        from orchestrator.plugins import InputBuilder

        with downloaded(self.tokenizer.files) as scratch:
            return InputBuilder(transformers.AutoTokenizer.from_pretrained(scratch), self.length)

    @cached_property
    def _graph(self) -> Any:
        return KnowledgeGraph.from_bytes(self.knowledge.files[FILE].read())

    def read(self, files: list[InputFile], output: Folder) -> dict[str, int]:
        from orchestrator.plugins import Task, read_dataset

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
        pieces = zip(texts, self._builder.pieces(texts), strict=True)
        output.write_json(SAMPLES, [{"text": text, "held_out": False, "ids": ids} for text, ids in pieces])
        counts = [len(options) for _, options, _ in questions]
        return {"options": max(counts), "statements": sum(counts)}

    def __call__(self, task: tuple[str, StoredFile, int], output: Folder) -> dict[str, Any]:
        source, file, most = task
        questions, graph, builder = json.loads(file.read()), self._graph, self._builder
        ids = np.full((len(questions), most, self.length), builder.tokenizer.pad_token_id)
        for row, (text, options, _) in enumerate(questions):
            context, *endings = builder.pieces([text, *options])
            for place, ending in enumerate(endings):
                framed = builder.frame(context, ending).ids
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
