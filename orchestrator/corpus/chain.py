"""Runs a document through the filters of a config."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module

from orchestrator.config.filters import ListedFilter, single_filters
from orchestrator.config.schema import Config
from orchestrator.corpus.context import Context
from orchestrator.corpus.document import Check, Document


@dataclass
class Chain:
    filters: list[ListedFilter]
    context: Context

    @classmethod
    def of(cls, config: Config) -> Chain:
        assert config.corpus
        return cls(single_filters(config.corpus.filters), Context(tuple(config.corpus.languages), config.data_seed))

    def failure(self, document: Document, edits: Counter[str]) -> Check | None:
        """The rule that drops the document, named `filter.rule`, or None. `edits` counts the filters that change it."""
        document.identify = self.context.identify
        try:
            return next(self._failures(document, edits), None)
        finally:
            document.forget_words()

    def _failures(self, document: Document, edits: Counter[str]) -> Iterator[Check]:
        if not document.text.strip():
            yield Check("empty", False)
        for name, settings, _ in self.filters:
            before = document.text
            for check in self.context.once(_load_filter, name)(document, settings, self.context):
                if not check.passed:
                    yield check._replace(rule=f"{name}.{check.rule}")
            if document.text != before:
                if not document.text.strip():
                    document.text = before
                    yield Check(f"{name}.nothing_left", False)
                edits[name] += 1


def _load_filter(name: str):  # type: ignore[no-untyped-def]
    return import_module(f"orchestrator.corpus.filters.{name}").apply
