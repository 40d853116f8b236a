"""What a filter may use beside its document and its settings."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from orchestrator.config.schema import Config
from orchestrator.corpus.document import Label
from orchestrator.corpus.inputs import Input, inputs_by_place
from orchestrator.corpus.languages import Identifier, guess_with_cld2, load_fasttext
from orchestrator.store.folder import StoredFile
from orchestrator.store.inputs import InputFile

Settings = TypeVar("Settings")
Loaded = TypeVar("Loaded")


@dataclass
class Context:
    languages: tuple[str, ...] = ()
    seed: int = 0
    language_model: str | None = None
    inputs: dict[str, list[Input]] = field(default_factory=dict)
    classifiers: dict[str, StoredFile] = field(default_factory=dict)
    """The trained quality classifiers, by their names in the corpus."""

    @classmethod
    def of(cls, config: Config, inputs: list[InputFile]) -> Context:
        corpus = config.corpus
        assert corpus
        return cls(tuple(corpus.languages), config.data_seed, corpus.language_model, inputs_by_place(corpus, inputs))

    def wants(self, language: str) -> bool:
        return not self.languages or language in self.languages

    def files(self, places: Iterable[str]) -> list[Input]:
        """The files that paths in the settings stand for."""
        return [given for place in places for given in self.inputs[place]]

    def once(self, load: Callable[[Settings, Context], Loaded], settings: Settings) -> Loaded:
        """`load(settings, context)`, which each worker calls only once."""
        key = (load, id(settings))
        if key not in self._loaded:
            self._loaded[key] = (load(settings, self), settings)  # Held, so that its id stays its own.
        return self._loaded[key][0]

    def identify(self, text: str) -> Label:
        return self.guess(text, ())[0]

    @cached_property
    def guess(self) -> Identifier:
        if not self.language_model:
            return guess_with_cld2
        return load_fasttext(self.files([self.language_model]), self.languages)

    @cached_property
    def _loaded(self) -> dict[tuple[Any, int], Any]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("guess", "_loaded")}
