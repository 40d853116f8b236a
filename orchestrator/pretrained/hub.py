"""Models on the Hugging Face hub. Where the hub cannot be reached, the store and then the hub's cache stand in."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from orchestrator.errors import InputError, StoppedError
from orchestrator.pretrained import files
from orchestrator.steps.result import Result
from orchestrator.store.folder import Folder
from orchestrator.store.inputs import InputFile

KIND = "pretrained"
_TIMEOUT_SECONDS, _SECONDS_TO_REMEMBER = 10, 600
_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Snapshot:
    name: str
    commit: str
    names: tuple[str, ...]
    """The files that can be had."""
    stored: Result | None = None
    """The copy in the store that holds them, where the hub does not answer."""

    @property
    def as_input(self) -> InputFile:
        return InputFile(f"hf://{self.name}@{self.commit}", 0, self.commit)

    def fetch(self, file: str, scratch: Path) -> Path:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        if self.stored:
            self.stored.files[file].download(scratch / file)
            return scratch / file
        if isinstance(cached := try_to_load_from_cache(self.name, file, revision=self.commit), str):
            return Path(cached)
        try:
            return Path(hf_hub_download(self.name, file, revision=self.commit))
        except Exception as error:  # The hub's client lets the errors of its transports through.
            if refusal := _refusal(error):
                raise InputError(f"{self.name}: {refusal}") from None
            raise StoppedError(f"{self.name}: the download of {file} failed: {error}") from None


def split(source: str) -> tuple[str, str]:
    name, _, revision = source.partition("@")
    return name, revision or "main"


def resolve(source: str, store: str, weights: bool) -> Snapshot:
    name, revision = split(source)
    answer = _on_hub(name, revision, time.monotonic() // _SECONDS_TO_REMEMBER)
    if isinstance(answer, Snapshot):
        files.choose(answer.names, weights, source)
        return answer
    for snapshot in _at_hand(name, revision, store):
        has_weights = files.WEIGHTS in snapshot.names or files.INDEX in snapshot.names
        if files.has_tokenizer(snapshot.names) and (has_weights or not weights):
            return snapshot
    cause = answer or (
        "the Hugging Face hub cannot be reached, and neither the store nor the hub's cache holds this model. "
        "Run or submit once from a machine that reaches the hub"
    )
    raise InputError(f"{source} is no folder, and {cause}")


@cache
def _on_hub(name: str, revision: str, period: float) -> Snapshot | str | None:
    """The model, the hub's refusal, or None for silence. A study asks once for each arm, so even that is kept."""
    from huggingface_hub import hf_hub_download, model_info

    try:
        info = model_info(name, revision=revision, timeout=_TIMEOUT_SECONDS)
        names = tuple(file.rfilename for file in info.siblings or ())
        if files.CONFIG in names:  # Tells a gated model early, and lets the hub's cache resolve this revision offline.
            hf_hub_download(name, files.CONFIG, revision=revision, etag_timeout=_TIMEOUT_SECONDS)
    except Exception as error:  # The hub's client lets the errors of its transports through.
        return _refusal(error)
    return Snapshot(name, str(info.sha), names)


def _at_hand(name: str, revision: str, store: str) -> Iterator[Snapshot]:
    from huggingface_hub import try_to_load_from_cache

    folder = Folder(store) / KIND
    results = [result for entry in folder.subfolders() if (result := Result.open(folder.url_of(entry)))]
    copies = [result for result in results if result.summary.get("name") == name]
    copies.sort(key=lambda result: result.manifest["finished"], reverse=True)
    stored = [(Snapshot(name, copy.summary["commit"], tuple(copy.files), copy), copy.summary) for copy in copies]
    yield from (snapshot for snapshot, summary in stored if revision in (summary["revision"], summary["commit"]))
    for file in (files.CONFIG, *files.VOCABULARIES):
        if isinstance(cached := try_to_load_from_cache(name, file, revision=revision), str):
            root = Path(cached).parent
            yield Snapshot(name, root.name, tuple(path.name for path in root.iterdir()))
            break
    if revision == "main":  # A copy that was first asked for by its commit has served this name since.
        yield from (snapshot for snapshot, summary in stored if _COMMIT.fullmatch(summary["revision"]))


def _refusal(error: Exception) -> str | None:
    """The hub's answer in words, or None when it gave none."""
    from huggingface_hub import errors

    if isinstance(error, errors.RevisionNotFoundError):
        return "the Hugging Face hub has that model, but no such revision of it"
    if isinstance(error, errors.GatedRepoError):
        return "the model is gated: accept its terms on the Hugging Face hub, and set HF_TOKEN"
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return "the Hugging Face hub offers no such model. Check the spelling, or set HF_TOKEN if it is private"
    return None
