"""`orchestrator predict` and `search`: putting a run's models to work. They need only its address."""

from __future__ import annotations

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.cli.output import Json, RunArgument, printable, show
from orchestrator.errors import InputError, OrchestratorError, StoppedError
from orchestrator.store.filesystem import absolute

if TYPE_CHECKING:
    from orchestrator.evaluation.stored import Models
    from orchestrator.pipeline.predicting import Predicting
    from orchestrator.steps.job import Compute

Texts = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[TEXT]...",
        help="A text. Or a pair, a question and its passage, or a text and its options. "
        "With --input, what is the same for every document, such as the question.",
    ),
]
Task = Annotated[str | None, typer.Option(metavar="NAME", help="Use the model of this task, where there are several.")]
Untuned = Annotated[bool, typer.Option("--pretrained", help="Use the model as it was before any fine-tuning.")]
Tokens = Annotated[int, typer.Option(min=1, help="The most tokens to continue a text with.")]
Input = Annotated[
    str | None,
    typer.Option(
        "--input",
        metavar="SOURCE",
        help="A file, folder, glob or URL; - for standard input; or an entry of corpus.sources in braces.",
    ),
]
Output = Annotated[
    str | None, typer.Option(metavar="FILE", help="A .jsonl or .parquet file. By default, standard output.")
]
Fields = Annotated[
    list[str] | None, typer.Option("--field", metavar="NAME", help="The field with the text. Repeat it for a pair.")
]
Keep = Annotated[list[str] | None, typer.Option(metavar="NAME", help="A further field to copy. It may be repeated.")]
Workers = Annotated[int | None, typer.Option(min=1, help="By default, one for each GPU, or else for each CPU.")]
BatchSize = Annotated[
    int | None, typer.Option(min=1, help="Rows of 128 tokens in a pass. Lower it when memory runs out.")
]
Dimensions = Annotated[int | None, typer.Option(min=1, help="Cut vectors to this size.")]
AsQueries = Annotated[bool, typer.Option("--queries", help="Embed the texts as queries, not as documents.")]

_DATA_FILE = re.compile(r"\S+\.(jsonl?|ndjson|[ct]sv|txt|parquet|arrow|warc|wet)(\.(gz|zst|bz2|xz))?", re.IGNORECASE)
_SHOWN_CHARACTERS = 300


def predict(
    run: RunArgument,
    texts: Texts = None,
    task: Task = None,
    source: Input = None,
    output: Output = None,
    fields: Fields = None,
    keep: Keep = None,
    workers: Workers = None,
    batch_size: BatchSize = None,
    dimensions: Dimensions = None,
    queries: AsQueries = False,
    pretrained: Untuned = False,
    tokens: Tokens = 40,
    as_json: Json = False,
) -> None:
    """Run a task's model on a text or on every document of a source. Or fill each [MASK], or continue the text."""
    from orchestrator.evaluation.stored import Models

    texts = texts or []
    _check_texts(texts)
    if pretrained and (task or source):
        raise InputError(f"{'--task' if task else '--input'} and --pretrained exclude each other")
    if not source and (not texts or output or fields or keep or workers or batch_size):
        raise InputError("--input is missing. Give it the documents, or give TEXT without the options for files")
    if source and as_json and not output:
        raise InputError("--json needs --output, since the predictions would go to standard output too")
    models = Models(run)
    with_head = [name for name, trial in models.trials.items() if "setup" in trial.summary]
    if not task and not pretrained and (source or (with_head and not re.search(r"\[MASK\]|<mask>", texts[0]))):
        task = _only(run, with_head or list(models.trials), ", or pass --pretrained" * (not source))
    if not task:
        return _predict_tokens(run, models, " ".join(texts), tokens, as_json)

    model = models.model(task)
    if dimensions or queries:
        if not (pooling := model.setup.pooling):
            raise InputError(f"--dimensions and --queries are for a model that makes vectors, which '{task}' has not")
        prompt = pooling["query_prompt" if queries else "document_prompt"]
        model = model.with_pooling(dimension=dimensions or pooling["dimension"], document_prompt=prompt)
    if source:
        from orchestrator.pipeline.predicting import STANDARD_STREAM, Predicting

        places = models.run.url, _source_entry(source), output or STANDARD_STREAM
        return _predict_files(Predicting(model, *places, texts, fields or (), keep or (), workers, batch_size), as_json)

    from orchestrator.evaluation.predict import predict_task

    result, text = predict_task(model, texts)
    return show({"task": task} | result, printable(text), as_json)


def _check_texts(texts: list[str]) -> None:
    if not all(map(str.strip, texts)) or any(text != text.encode(errors="replace").decode() for text in texts):
        raise InputError("TEXT is empty, or is not in the terminal's encoding")
    for text in texts:
        if _DATA_FILE.fullmatch(text) or (re.search(r"\w[./]", text) and os.path.exists(text)):
            raise InputError(f"{text} is the name of a file. To read the documents in it, write --input {text}")


def _only(run: str, tasks: list[str], otherwise: str = "") -> str:
    if not tasks:
        raise InputError(f"{run} has no finished task with a model for this. For vectors, add one of kind `retrieval`")
    if len(tasks) > 1:
        raise InputError(f"choose a model with --task ({', '.join(tasks)}){otherwise}")
    return tasks[0]


def _predict_tokens(run: str, models: Models, text: str, tokens: int, as_json: bool) -> None:
    if (model := models.pretrained) is None:
        raise InputError(f"{run} has no finished model yet")

    from orchestrator.evaluation.predict import predict_tokens

    result = predict_tokens(model, text, tokens)
    if result["kind"] == "masks":
        lines = [", ".join(f"{one['text']} ({one['probability']:.1%})" for one in top) for top in result["prediction"]]
    else:
        lines = f"{result['text']}{result['prediction']}".split("\n")
    show(result, "\n".join(map(printable, lines)), as_json)


def _source_entry(source: str) -> dict[str, Any]:
    from orchestrator.config.yaml_reader import parse

    if not re.fullmatch(r"\{.*:.*\}", source, re.DOTALL):
        return {"path": source}
    document = parse(source, "--input", "")
    for _, problem in document.problems:
        raise InputError(f"--input: {problem}")
    return document.value


def _predict_files(work: Predicting, as_json: bool) -> None:
    from orchestrator.cli.progress import terminal_progress

    try:
        with terminal_progress() as progress:
            result = work.execute(progress, _quiet_cluster)
    except KeyboardInterrupt:
        raise StoppedError("stopped") from None
    remarks = [
        *(f"{count:,} skipped as {reason}" for reason, count in result["skipped"].items()),
        *[f"{result['cut']:,} cut to fit the model"] * bool(result["cut"]),
        *[f"{result['errors']:,} with an `error` in place of a prediction"] * bool(result["errors"]),
    ]
    text = "; ".join([f"{result['documents']:,} documents", *remarks])
    if result["output"]:
        show(result, f"{text}\nPredictions: {printable(result['output'])}", as_json)
    else:
        print(text, file=sys.stderr)


@contextmanager
def _quiet_cluster() -> Iterator[Compute]:
    """What Ray and its workers print would get among the predictions. It is shown only after a failure."""
    from orchestrator.cli.progress import redirected
    from orchestrator.compute.cluster import connect

    with tempfile.TemporaryFile("a+b") as log:
        try:
            with redirected(log), connect() as compute:
                yield compute
        except OrchestratorError as error:
            if type(error) is OrchestratorError:
                log.seek(0)
                print(log.read().decode(errors="replace")[-5000:], file=sys.stderr)
            raise


def search(
    run: RunArgument,
    vectors: Annotated[str, typer.Argument(metavar="FILE", help="What `predict --input` wrote with a retrieval task.")],
    query: Annotated[str, typer.Argument(metavar="QUERY")],
    task: Task = None,
    top: Annotated[int, typer.Option(min=1, help="The documents to show.")] = 5,
    as_json: Json = False,
) -> None:
    """Find the documents that are nearest to a query, each with its best passage."""
    from orchestrator.evaluation.stored import Models
    from orchestrator.evaluation.tasks.retrieval import Retrieval

    if not query.strip() or query != query.encode(errors="replace").decode():
        raise InputError("QUERY is empty, or is not in the terminal's encoding")
    models = Models(run)
    model = models.model(
        task or _only(run, [one for one in models.trials if isinstance(models.model(one).task, Retrieval)])
    )
    if not isinstance(model.task, Retrieval):
        raise InputError(f"'{task}' is no task of kind `retrieval`")

    from orchestrator.evaluation.search import search

    hits = search(model, absolute(vectors), query, top)
    lines = [
        printable(line)
        for hit in hits
        for line in (
            f"{hit['score']:.3f}  {hit['id']}, characters {hit['start']:,} to {hit['end']:,}",
            f"       {' '.join(hit['text'].split()):.{_SHOWN_CHARACTERS}}",
        )
    ]
    show(hits, "\n".join(lines), as_json)
