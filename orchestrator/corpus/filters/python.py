"""Calls a function of the user's. Its module is run from the very file that entered the fingerprint."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from orchestrator.config.corpus import PythonFilter
from orchestrator.corpus.document import Check, Document
from orchestrator.corpus.filtering import Context
from orchestrator.corpus.inputs import Input, opened
from orchestrator.errors import InputError, did_you_mean


def apply(document: Document, settings: PythonFilter, context: Context) -> Iterator[Check]:
    function, source = context.once(load_function, settings)
    name = settings.function.split(":")[1]
    before = document.text
    try:
        outcome = function(document, **settings.arguments)
        if isinstance(document.text, str) and document.text is not before:
            document.text.encode()  # Half a surrogate pair could not be stored.
    except Exception as error:
        raise _failure(source, error, f"{name} failed on document {document.id}") from None
    if not isinstance(outcome, bool | np.bool_ | str) or not isinstance(document.text, str):
        raise source.error(f"{name} should leave a text and return True, False or a reason, not {outcome!r:.60}")
    if isinstance(outcome, str):  # A reason names a file of rejects.
        yield Check(re.sub(r"\W+", "_", outcome)[:40] or name, False, outcome)
    yield Check(name, bool(outcome))


def load_function(settings: PythonFilter, context: Context) -> tuple[Callable[..., Any], Input]:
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
