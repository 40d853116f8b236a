"""Settings of the filters that rewrite text, consult a list or a model, or call the user's code."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from orchestrator.config.quality import Share
from orchestrator.config.section import How, Location, Section

Files = Annotated[list[Location], BeforeValidator(lambda value: [value] if isinstance(value, str) else value), How]
"""One path, folder, glob or URL, or a list of them. The corpus step identifies them by their content."""


class NoSettings(Section):
    pass


class Blocklist(Section):
    lists: Files
    """Text files with one entry on each line, where `#` starts a comment."""


class MaskPersonalData(Section):
    email: str | None = "<email>"
    """What stands in for an e-mail address. `null` leaves them."""
    phone: str | None = "<phone>"
    """What stands in for a phone number."""
    ip: str | None = "<ip>"
    """What stands in for a public IP address."""
    iban: str | None = "<iban>"
    """What stands in for an international bank account number with a valid checksum."""
    card: str | None = "<card>"
    """What stands in for a payment card's number with a valid checksum."""


class FixUnicode(Section):
    normal_form: Literal["NFC", "NFKC"] | None = "NFC"
    """The Unicode normal form of the result."""


class QualityClassifier(Section):
    trusted: Files
    """Good text: a finished corpus, or files that a `path` source reads."""
    text_field: Annotated[str, Field(min_length=1)] = "text"
    """The field or column of those files that holds the text."""
    pareto: Annotated[float, Field(gt=0)] | None = 9
    """A document with score s is kept with chance (2 - s) to the power of minus this. `null` only stores the score."""
    min_score: Share | None = None
    """A plain threshold on the score."""


class PythonFilter(Section):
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
