"""Runs a document through the filters of a config."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib import import_module

from orchestrator.config.corpus import CorpusConfig
from orchestrator.config.filters import ListedFilter
from orchestrator.corpus.context import Context
from orchestrator.corpus.document import Check, Document

OnEdit = Callable[[str, str, str], None]
"""Takes the name of a filter that changed a text, and the text before and after."""


@dataclass
class Chain:
    """The filters of one source."""

    for_web_pages: list[ListedFilter]
    for_other_text: list[ListedFilter]
    context: Context

    @classmethod
    def of(cls, corpus: CorpusConfig, source: int | None, context: Context) -> Chain:
        return cls(corpus.filters_for(source, web=True), corpus.filters_for(source, web=False), context)

    def failure(self, document: Document, on_edit: OnEdit = lambda *_: None) -> Check | None:
        """The rule that drops the document, named `filter.rule`, or None."""
        document.identify = self.context.identify
        try:
            return next(self._failures(document, on_edit), None)
        finally:
            document.forget_words()

    def _failures(self, document: Document, on_edit: OnEdit) -> Iterator[Check]:
        if not document.text.strip():
            yield Check("empty", False)
        for name, settings, _ in self.for_web_pages if document.web else self.for_other_text:
            before = document.text
            for check in _filter_named(name)(document, settings, self.context) or ():
                if not check.passed:
                    yield check._replace(rule=f"{name}.{check.rule}")
            if document.text != before:
                if not document.text.strip():
                    document.text = before
                    yield Check(f"{name}.nothing_left", False)
                on_edit(name, before, document.text)


@cache
def _filter_named(name: str) -> Callable[..., Iterable[Check] | None]:
    return import_module(f"orchestrator.corpus.filters.{name}").apply
