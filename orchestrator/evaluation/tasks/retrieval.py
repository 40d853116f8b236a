"""Finding each query's documents by their vectors, beside BM25."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import numpy as np
from pydantic import Field, WrapValidator

from orchestrator.config.evaluate import Names, Split, one_or_several
from orchestrator.config.section import How
from orchestrator.config.training import Count
from orchestrator.errors import InputError
from orchestrator.evaluation import bootstrap, metrics
from orchestrator.evaluation.examples import Decision, Example, TaskFormat, TaskRow, number_of, text_of, texts_of
from orchestrator.evaluation.metrics import Metrics
from orchestrator.evaluation.queries import Query, read_beir
from orchestrator.evaluation.tasks.base import Prediction, Setup
from orchestrator.evaluation.tasks.embedding import EmbeddingModel, EmbeddingTask

if TYPE_CHECKING:
    from orchestrator.evaluation.readers import File

_SCORES_AT_ONCE = 1 << 26
_NEGATIVES = re.compile(r"(hard[ _])?neg(ative)?s?([ _]?\d+)?", re.IGNORECASE)
_RELEVANCE = ("label", "relevance", "score")


class RetrievalModel(EmbeddingModel):
    task: Retrieval

    def predict(self, examples: Sequence[Any]) -> list[Prediction]:
        documents = examples[0].documents
        found = zip(self._search(examples, documents), _bm25(examples, documents), strict=True)
        return [line | {"bm25": ranking} for line, ranking in found]

    def validate(self, examples: Sequence[Any]) -> Metrics:
        """Queries that are held out of `train` search only their own documents, which is quick enough for an epoch."""
        documents = examples[0].documents
        own = documents if self.task.dev else {name: documents[name] for query in examples for name in query.label}
        return self.measure(examples, self._search(examples, own))

    def predict_whole(self, examples: Sequence[Example]) -> list[Prediction]:
        return list(self.embed_whole([example.texts[0] for example in examples], self.pooling.document_prompt))

    def _search(self, queries: Sequence[Query], documents: dict[str, str]) -> list[Prediction]:
        names = list(documents)
        asked, are_cut = self.embed([query.texts[0] for query in queries], self.pooling.query_prompt)
        stored, long = self.embed(list(documents.values()), self.pooling.document_prompt)
        cut = {name for name, is_cut in zip(names, long, strict=True) if is_cut}
        lines: list[Prediction] = [
            {"cut": True} if is_cut or not cut.isdisjoint(query.relevant) else {}
            for query, is_cut in zip(queries, are_cut, strict=True)
        ]
        for size in (None, *self.task.dimensions):
            nearest = self._nearest(self.shortened(asked, size), self.shortened(stored, size))
            for line, (scores, places) in zip(lines, nearest, strict=True):
                ranking = [names[at] for at in places]
                line |= {f"at_{size}": ranking} if size else {"prediction": ranking, "scores": scores}
        return lines

    def _nearest(self, queries: np.ndarray, documents: np.ndarray) -> Iterator[tuple[list[float], list[int]]]:
        import torch

        stored = torch.from_numpy(documents).to(self.device)
        for part in torch.from_numpy(queries).split(max(_SCORES_AT_ONCE // len(stored), 1)):
            best = (part.to(self.device) @ stored.T).topk(min(metrics.DEPTH, len(stored)))
            yield from zip(best.values.cpu().double().round(decimals=6).tolist(), best.indices.tolist(), strict=True)


def _bm25(queries: Sequence[Query], documents: dict[str, str]) -> Iterator[list[str]]:
    """Lucene's variant. No language's stop words or stemmer are assumed."""
    import bm25s

    names, index, depth = list(documents), bm25s.BM25(), min(metrics.DEPTH, len(documents))
    # A word that no query can have, since the library fails on a collection without any.
    index.index([metrics.summary_words(text) or ["-"] for text in documents.values()], show_progress=False)
    for query in queries:
        scores = index.get_scores(metrics.summary_words(query.texts[0]) or ["?"])
        found = np.flatnonzero((scores > 0) & (scores >= np.partition(scores, -depth)[-depth]))
        yield [names[at] for at in found[np.argsort(-scores[found], kind="stable")[:depth]]]


class Retrieval(EmbeddingTask):
    """The documents that answer a query. It trains contrastively, on pairs from `train` or from the corpus."""

    model_class = RetrievalModel
    rates = metrics.OF_RANKINGS
    other_metrics = tuple(f"bm25_{name}" for name in metrics.OF_RANKINGS)
    has_label_column = False
    label_names: ClassVar[dict[str, str]] = {}  # type: ignore[misc]

    test: Annotated[Split | dict[str, Split], WrapValidator(one_or_several)] | None = None  # type: ignore[assignment]
    """The queries to score on, or several sets by name. By default, pairs from documents of the corpus."""
    label: str | None = None
    """A column with each pair's relevance, where 0 is a hard negative. By default `label`, `relevance` or `score`."""
    negatives: Names = []
    """The columns with hard negatives, each a text or a list. By default, those called `negative` or the like."""
    max_negatives: Annotated[int, Field(ge=0)] = 4
    """The most hard negatives that a pair brings to its batch."""
    corpus_pairs: Count | None = None
    """In place of `train`, makes up to this many pairs from the run's corpus, with no labels."""
    batch_size: Count = 64
    """Pairs in a step, over all workers. Each query is told apart from every document in it."""
    micro_batch_size: Annotated[Count, How] = 32
    """The pairs whose activations a worker keeps. A larger batch is computed twice, for the same gradient."""
    temperature: Annotated[float, Field(gt=0)] = 0.05
    """Cosines are divided by this in the loss."""
    dimensions: list[Count] = []
    """Matryoshka sizes: the first so many numbers of a vector are trained and scored too."""
    query_prompt: str | None = None
    """What goes before each query. By default, the model's own."""
    document_prompt: str | None = None
    """What goes before each document. By default, the model's own."""

    @property
    def trains(self) -> bool:
        return bool(self.train or self.corpus_pairs)

    @property
    def tests(self) -> dict[str, Split]:
        return super().tests if self.test else {}

    @property
    def pairs_from_corpus(self) -> dict[str, int]:
        return ({"train": self.corpus_pairs} if self.corpus_pairs else {}) | ({} if self.test else {"test": 500})

    def conflicts(self) -> Iterator[tuple[str, str]]:
        yield from super().conflicts()
        if self.train and self.corpus_pairs:
            yield "corpus_pairs", "cannot be set together with `train`"
        if self.batch_size < 2:
            yield "batch_size", "should be 2 or more, since the other pairs of a batch are a query's negatives"

    def example(self, record: TaskRow, layout: TaskFormat) -> Example:
        """Its label has the relevance of each of the row's documents, by their text."""
        (query, _), column = texts_of(record, layout, 2), layout.text[1]
        if not query.strip():
            raise record.location.error(f"'{layout.text[0]}' is empty")
        if not (documents := _texts_in(record, column)):
            raise record.location.error(f"'{column}' is empty")
        graded = self.label or next((name for name in _RELEVANCE if record.find(name) is not None), None)
        gain = number_of(record[graded], record) if graded else 1.0
        others = self.negatives or filter(_NEGATIVES.fullmatch, record.fields)
        negatives = [text for name in others for text in _texts_in(record, name)]
        return Example([query], dict.fromkeys(negatives, 0.0) | dict.fromkeys(documents, gain))

    def read_split(
        self, name: str, files: list[File], read_rows: Callable[[], tuple[list[Example], TaskFormat]]
    ) -> tuple[Sequence[Example], TaskFormat]:
        queries = read_beir(files, name)
        if queries is None:
            queries = _gathered(*read_rows())
        # As in TREC's tools. Such a query can neither be scored nor learnt from.
        if not (answerable := [query for query in queries if query.relevant]):
            raise InputError("no query has a relevant document")
        if name == "train" and len({document for query in answerable for document in query.label}) < 2:
            raise InputError("all queries have the same document, so there is nothing to tell apart")
        return answerable, TaskFormat(text=("text",))

    def split_group(self, example: Any) -> tuple[str, ...]:
        return (example.relevant[0],)

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction], setup: Setup) -> Metrics:
        return {name: float(np.mean(own)) for name, own in self._of_each(examples, predictions).items()}

    def resamplers(
        self, examples: Sequence[Example], predictions: Sequence[Prediction], setup: Setup
    ) -> list[bootstrap.Resampler]:
        return [bootstrap.means(self._of_each(examples, predictions))]

    def _of_each(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> dict[str, Sequence[float]]:
        def of(key: str) -> dict[str, Sequence[float]]:
            return metrics.of_each_ranking([one.label for one in examples], [line[key] for line in predictions])

        scores = of("prediction") | {f"ndcg@10_{size}d": of(f"at_{size}")["ndcg@10"] for size in self.dimensions}
        return scores | ({f"bm25_{name}": own for name, own in of("bm25").items()} if "bm25" in predictions[0] else {})

    def decisions(self, example: Any, prediction: Prediction, setup: Setup) -> list[Decision]:
        first = prediction["prediction"][0]
        gold = first if first in example.relevant else example.relevant[0]
        return [Decision(example.documents[gold], example.documents[first], prediction["scores"][0])]

    def typed_example(self, texts: list[str]) -> Example:
        self.expect(len(texts) == 1, "one text. To find documents, use `orchestrator search`")
        return Example(texts)

    def describe(self, prediction: Prediction) -> str:
        return " ".join(f"{value:.6f}" for value in prediction["embedding"])


def _texts_in(record: TaskRow, column: str) -> list[str]:
    """A cell may be empty, but the column must be there."""
    value = record.fields[column] if column in record.fields else record[column]
    texts = (text_of(one, record, column) for one in (value if isinstance(value, list) else [value]) if one is not None)
    return [text for text in texts if text.strip()]


def _gathered(rows: list[Example], layout: TaskFormat) -> list[Query]:
    """Rows with the same query are one query, except in SQuAD, whose questions each belong to their paragraph."""
    names = {text: str(at) for at, text in enumerate({text: None for row in rows for text in row.label}, 1)}
    documents, queries = {name: text for text, name in names.items()}, dict[Any, Query]()
    for number, row in enumerate(rows):
        key = number if layout.text == ("question", "context") else row.texts[0]
        judged = queries.setdefault(key, Query(row.texts, location=row.location, id=row.id, documents=documents)).label
        for text, gain in row.label.items():
            judged[names[text]] = max(gain, judged.get(names[text], 0))
    return list(queries.values())
