"""Runs a document through the filters of a config."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib import import_module

from orchestrator.config.edits import MaskPersonalData
from orchestrator.config.filters import ListedFilter
from orchestrator.corpus.context import Context
from orchestrator.corpus.document import Check, Document
from orchestrator.corpus.filters.mask_personal_data import mask


@dataclass
class Chain:
    filters: list[ListedFilter]
    context: Context

    def failure(self, document: Document, edits: Counter[str]) -> Check | None:
        """The rule that drops the document, named `filter.rule`, or None. `edits` counts the filters that change it."""
        document.identify = self.context.identify
        try:
            return next(self._failures(document, edits), None)
        finally:
            document.forget_words()

    def redact(self, text: str) -> str:
        """Masks in the text of a reject what would have been masked, had it got that far."""
        for _, settings, _ in self.filters:
            if isinstance(settings, MaskPersonalData):
                text = mask(text, settings)
        return text

    def _failures(self, document: Document, edits: Counter[str]) -> Iterator[Check]:
        if not document.text.strip():
            yield Check("empty", False)
        for name, settings, _ in self.filters:
            before = document.text
            for check in _filter_named(name)(document, settings, self.context) or ():
                if not check.passed:
                    yield check._replace(rule=f"{name}.{check.rule}")
            if document.text != before:
                if not document.text.strip():
                    document.text = before
                    yield Check(f"{name}.nothing_left", False)
                edits[name] += 1


@cache
def _filter_named(name: str) -> Callable[..., Iterable[Check] | None]:
    return import_module(f"orchestrator.corpus.filters.{name}").apply
