"""The step that predicts for every extracted document of a source. Each task leaves one part of the output."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.errors import InputError
from orchestrator.evaluation.examples import RowLocation, TaskRow
from orchestrator.evaluation.stored import StoredModel
from orchestrator.evaluation.tasks.base import Prediction, TaskModel
from orchestrator.steps.job import Job
from orchestrator.steps.process import heavy_imports
from orchestrator.steps.step import Result, Step
from orchestrator.store.folder import Folder, StoredFile

# Tasks grow with the input, between what is worth a receipt and what a worker should hold or lose to a kill.
_TASK_BYTES, _MOST_TASK_ROWS = (32 << 10, 2 << 20), 8192
_BATCH_ON_GPU = 256
_NOWHERE = RowLocation("", 0)


@dataclass(frozen=True)
class Request:
    model: StoredModel
    given: Mapping[str, str]
    """By the task's column, a text that is the same for every document, such as a question."""
    fields: Mapping[str, str]
    """For its other columns, the extracted documents' own."""
    parquet: bool
    workers: int | None = None
    batch_size: int | None = None


def predictions_step(request: Request, extract: Step) -> Step:
    settings = {"model": request.model.trial.manifest["fingerprint"], "setup": asdict(request.model.setup)}
    return Step(
        name="predict",
        stage="predict",
        kind="predictions",
        version=1,
        settings=settings | {"given": request.given, "fields": request.fields, "parquet": request.parquet},
        build="orchestrator.evaluation.documents:build",
        needs=(extract,),
        argument=request,
    )


def build(job: Job) -> dict[str, Any]:
    (extract,), request = job.needs.values(), job.step.argument
    shards, (least, most) = extract.shards, _TASK_BYTES
    target = min(max(math.isqrt(sum(shard["bytes"] for shard in shards) << 11), least), most)
    parts = []
    for shard in shards:
        rows = shard["documents"]
        size = max(min(rows * target // max(shard["bytes"], 1), _MOST_TASK_ROWS), 1)
        parts += [(extract.files[shard["name"]], range(at, min(at + size, rows))) for at in range(0, rows, size)]
    worker, sizes = _Worker(request, job.compute.capacity().gpus), [len(rows) for _, rows in parts]
    options: dict[str, Any] = {"workers": request.workers, "sizes": sizes, "unit": "documents", "on_devices": True}
    done = [one.value for one in job.map("predicting", worker, list(enumerate(parts)), **options)]
    return {
        "documents": sum(sizes),
        "skipped": extract.summary["dropped"],
        **{key: sum(one[key] for one in done) for key in ("cut", "errors")},
    }


class _Worker:
    """It keeps its model, and the shard that it read last, from task to task."""

    def __init__(self, request: Request, on_gpus: bool) -> None:
        self._request, self._on_gpus = request, on_gpus
        self._shard: tuple[StoredFile, pa.Table] | None = None

    @cached_property
    def _model(self) -> TaskModel:
        with heavy_imports():
            from orchestrator.evaluation.models import open_device
            from orchestrator.training.devices import tune_allocator

        stored, device = self._request.model, open_device(self._on_gpus)
        tune_allocator(device, zero_stage=0)
        # A language model's logits are large, so it keeps to the size that its task was scored with.
        is_roomy = device.type == "cuda" and stored.setup.max_length and not stored.setup.columns
        size = self._request.batch_size or (_BATCH_ON_GPU if is_roomy else stored.task.micro_batch_size)
        return replace(stored, task=stored.task.model_copy(update={"micro_batch_size": size})).open(device)

    def __call__(self, task: tuple[int, tuple[StoredFile, range]], output: Folder) -> dict[str, int]:
        number, (file, rows) = task
        if not self._shard or self._shard[0] != file:
            self._shard = file, pq.ParquetFile(pa.BufferReader(file.read())).read(use_threads=False)
        documents = self._shard[1][rows.start : rows.stop].drop_columns("web").to_pylist()
        lines = [
            {key: value for key, value in document.items() if key != "url" or value} | found
            for document, found in zip(documents, self._predict(documents), strict=True)
        ]
        output.write(f"parts/{number:08d}", _parquet(lines) if self._request.parquet else _json_lines(lines))
        return {"cut": sum("cut" in line for line in lines), "errors": sum("error" in line for line in lines)}

    def _predict(self, documents: list[dict[str, Any]]) -> Iterator[Prediction]:
        """A document that lacks something gets an `error`, since it should not end a job of days."""
        model, request, layout, examples, errors = self._model, self._request, self._request.model.layout, [], {}
        for at, document in enumerate(documents):
            fields = {column: document[field] for column, field in request.fields.items()}
            try:
                examples.append(model.task.unlabelled(TaskRow({**request.given, **fields}, _NOWHERE), layout))
            except InputError as error:
                errors[at] = {"error": str(error).removeprefix(f"{_NOWHERE}: ")}
        found = zip(examples, model.predict_whole(examples) if examples else [], strict=True)
        for at in range(len(documents)):
            yield errors.get(at) or model.task.output(*next(found), model.setup)


def as_json(vector: np.ndarray) -> list[float]:
    """With no more digits than its 32 bits have."""
    return vector.astype(float).round(7).tolist()


def _json_lines(lines: Iterable[Prediction]) -> bytes:
    return "".join(f"{json.dumps(line, ensure_ascii=False, default=as_json)}\n" for line in lines).encode()


def _parquet(lines: list[Prediction]) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_struct_array(pa.array(lines)), sink, compression="zstd")
    return sink.getvalue().to_pybytes()


def join_parts(result: Result, stream: IO[bytes]) -> None:
    parts = result.files_under("parts/")
    if not result.manifest["settings"]["parquet"]:
        stream.writelines(part.read() for part in parts)
        return
    # A part in which a column is absent, or has only empty lists, does not know its type.
    schemas = {pq.read_schema(pa.BufferReader(part.read())): None for part in parts}
    empty = pa.unify_schemas(list(schemas), promote_options="permissive").empty_table()
    with pq.ParquetWriter(stream, empty.schema, compression="zstd") as writer:
        for part in parts:
            table = pq.ParquetFile(pa.BufferReader(part.read())).read()
            writer.write_table(pa.concat_tables([empty, table], promote_options="permissive"))
