"""The `python` filter, which calls a user's function. Its module is run from the file that entered the fingerprint."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import JsonValue, model_validator

from orchestrator.config.corpus import Filter
from orchestrator.config.section import How, Location
from orchestrator.corpus.filters import Check
from orchestrator.corpus.inputs import Input, opened
from orchestrator.errors import InputError, did_you_mean

if TYPE_CHECKING:
    from orchestrator.corpus.document import Document
    from orchestrator.corpus.filtering import Context


class PythonFilter(Filter):
    """Calls a function of your own: `{python: "my_filters:keep"}`."""

    function: str
    """`module:name`. It takes a document, and returns True to keep it, or False or a reason to drop it."""
    arguments: dict[str, JsonValue] = {}
    """Keyword arguments for the function."""
    file: Annotated[Location | None, How] = None
    """The module's source. By default, found beside the config, in the working directory or among those installed."""

    @model_validator(mode="before")
    @classmethod
    def _find_file(cls, data: Any) -> Any:
        data = {"function": data} if isinstance(data, str) else data
        function = data.get("function") if isinstance(data, dict) else None
        if not isinstance(function, str):
            return data
        if not re.fullmatch(r"\w+(\.\w+)*:\w+", function):
            raise ValueError(f"{function!r:.60} should be an import path such as my_filters:keep")
        return data | {"file": data.get("file") or _source_of(function.split(":")[0], getattr(function, "base", ""))}

    def apply(self, document: Document, context: Context) -> Iterator[Check]:
        function, source = context.once(_load_function, self)
        name = self.function.split(":")[1]
        before = document.text
        try:
            outcome = function(document, **self.arguments)
            if isinstance(document.text, str) and document.text is not before:
                document.text.encode()  # Half a surrogate pair could not be stored.
        except Exception as error:
            raise _failure(source, error, f"{name} failed on document {document.id}") from None
        if not isinstance(outcome, bool | np.bool_ | str) or not isinstance(document.text, str):
            raise source.error(f"{name} should leave a text and return True, False or a reason, not {outcome!r:.60}")
        if isinstance(outcome, str):  # A reason names a file of rejects.
            yield Check(re.sub(r"\W+", "_", outcome)[:40] or name, False, outcome)
        yield Check(name, bool(outcome))

    def check(self, key: str, get_context: Callable[[], Context]) -> None:
        _load_function(self, get_context())


def _source_of(module: str, base: str) -> str:
    stem = module.replace(".", "/")
    for folder in (base, "", *sys.path):
        for name in (f"{stem}.py", f"{stem}/__init__.py"):
            if os.path.isfile(path := os.path.join(folder, name)):
                return os.path.abspath(path)
    with suppress(ImportError, ValueError):  # An editable install is not on sys.path.
        if (spec := importlib.util.find_spec(module)) and spec.origin and spec.origin.endswith(".py"):
            return spec.origin
    raise ValueError(f"there is no {stem}.py beside the config, in the working directory or among installed modules")


def _load_function(settings: PythonFilter, context: Context) -> tuple[Callable[..., Any], Input]:
    path, name = settings.function.split(":")
    source = context.files([str(settings.file)])[0]
    # Under a name of its own, so that a file called `filters.py` or `re.py` hides no other module.
    module = sys.modules[f"{path}__filter"] = ModuleType(f"{path}__filter")
    module.__file__ = source.file.url
    module.__package__ = path if source.file.url.endswith("/__init__.py") else path.rpartition(".")[0]
    with opened(source) as stream:
        code = stream.read()
    try:
        exec(compile(code, source.file.url, "exec"), vars(module))
    except Exception as error:
        raise _failure(source, error, "it cannot be imported") from None
    functions = [key for key, value in vars(module).items() if callable(value)]
    if name not in functions:
        raise source.error(f"it has no function '{name}'; {did_you_mean(name, functions)}")
    return getattr(module, name), source


def _failure(source: Input, error: Exception, what: str) -> InputError:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == source.file.url]
    return source.error(f"{f'line {lines[-1]}: ' if lines else ''}{what}: {type(error).__name__}: {error}")
