"""The step that brings in a model from elsewhere."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestrator.config.pretrained import is_hub_name
from orchestrator.errors import InputError
from orchestrator.pretrained import files, hub, places
from orchestrator.steps.step import Step
from orchestrator.store.inputs import InputFile, open_input
from orchestrator.store.retries import first_contact


def pretrained_step(name: str, source: str, config_key: str, stage: str, weights: bool = True, *, store: str) -> Step:
    """`source` is the `Pretrained` value of the setting `config_key`. The result loads with `from_pretrained`."""

    def find_inputs() -> list[InputFile]:
        with _blaming(source, config_key):
            if is_hub_name(source):
                return [hub.resolve(source, store, weights).as_input]
            return places.find(source, weights)

    return Step(
        name=name,
        stage=stage,
        kind=hub.KIND,
        version=1,
        settings={"weights": weights} | ({"name": hub.split(source)[0]} if is_hub_name(source) else {}),
        build="orchestrator.pretrained.fetching:build",
        find_inputs=find_inputs,
        argument=(str(source), config_key),
        config_key=config_key.rpartition(".")[0],
    )


def config_of(source: str, store: str, config_key: str | None = None) -> dict[str, Any]:
    """A model's config.json. No weights are read."""
    with _blaming(source, config_key):
        if is_hub_name(source):
            snapshot = hub.resolve(source, store, weights=False)
            if files.CONFIG in snapshot.names:
                with tempfile.TemporaryDirectory() as scratch:
                    return files.parse(snapshot.fetch(files.CONFIG, Path(scratch)).read_bytes(), source)
        else:
            for file in places.find(source, weights=False):
                if file.url.endswith(f"/{files.CONFIG}"):
                    with open_input(file.url) as stream:
                        return files.parse(stream.read(), file.url)
        raise InputError(f"{source} is no transformers model: it has no {files.CONFIG}")


@contextmanager
def _blaming(source: str, key: str | None) -> Iterator[None]:
    try:
        with first_contact(f"{source} cannot be read"):
            yield
    except InputError as error:
        raise InputError(str(error), key) from None
