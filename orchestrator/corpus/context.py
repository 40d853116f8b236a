"""What a filter may use beside its document and its settings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from orchestrator.corpus.document import Label
from orchestrator.corpus.identifiers import identify_with_cld2

Settings = TypeVar("Settings")
Loaded = TypeVar("Loaded")


@dataclass
class Context:
    languages: tuple[str, ...] = ()
    seed: int = 0
    _loaded: dict[tuple[Any, int], Any] = field(default_factory=dict)

    @cached_property
    def identify(self) -> Callable[[str], Label]:
        return identify_with_cld2

    def wants(self, language: str) -> bool:
        return not self.languages or language in self.languages

    def once(self, load: Callable[[Settings], Loaded], settings: Settings) -> Loaded:
        """`load(settings)`, which each worker calls only once."""
        key = (load, id(settings))
        if key not in self._loaded:
            self._loaded[key] = load(settings)
        return self._loaded[key]
