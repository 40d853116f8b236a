"""The type of a setting that names a model from elsewhere."""

from __future__ import annotations

import os
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from orchestrator.config.section import How, Place
from orchestrator.store.filesystem import absolute, is_local

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)


def is_hub_name(source: str) -> bool:
    """Whether the value of a `Pretrained` is a Hugging Face name. Any other is an absolute path or a URL."""
    return _HUB_NAME.fullmatch(source) is not None


def _locate(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not value:
        raise ValueError("is empty, and should be a Hugging Face name, a folder or a URL")
    place = absolute(str(value), getattr(value, "base", ""))
    # As in transformers, a folder wins over a model of the same name.
    return str(value) if is_hub_name(value) and not (is_local(place) and os.path.isdir(place)) else place


Pretrained = Annotated[str, BeforeValidator(_locate), AfterValidator(Place), How]
"""A Hugging Face `name` or `name@revision`, a folder, an export's URL, a run's address or a checkpoint's URL.

Write `Annotated[Pretrained | None, How]`. A name counts among the config's places as a path does, so that changing it
makes an unfinished run look the model up again.
"""
