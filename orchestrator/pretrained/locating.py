"""Finds the files of a pretrained model: on the Hugging Face hub, in a folder, a run or a checkpoint."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from orchestrator.checkpoints.catalog import MODEL_FILES, checkpoint_folder
from orchestrator.checkpoints.reader import Checkpoint
from orchestrator.errors import InputError, StoppedError
from orchestrator.steps.step import MANIFEST, Lock, Result, find_training, step_url
from orchestrator.store.folder import Folder, checksum
from orchestrator.store.inputs import InputFile, find_files

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
VOCABULARIES = (
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
    "spm.model",
)
_COMPANIONS = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "bpe.codes",
    "knowledge.tensors",
)
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_UNSAFE = (".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack")


def choose(names: Collection[str], weights: bool, source: str) -> list[str]:
    """The files to take from a model that has `names`, sorted."""
    chosen = [name for name in (CONFIG, *VOCABULARIES, *_COMPANIONS) if name in names]
    if not weights:
        if not has_tokenizer(names):
            raise InputError(f"{source} has no tokenizer: none of {', '.join(VOCABULARIES)} is there")
        return sorted(chosen)
    if CONFIG not in names:
        raise InputError(f"{source} is no transformers model: it has no {CONFIG}")
    if WEIGHTS in names:
        return sorted([*chosen, WEIGHTS])
    if INDEX in names:
        return sorted([*chosen, INDEX, *filter(_SHARD.fullmatch, names)])
    if unsafe := sorted(name for name in names if name.endswith(_UNSAFE) and "model" in name):
        raise InputError(
            f"{source} has its weights only as {unsafe[0]}, and only safetensors are read, since a pickle can run "
            "code. If you trust it, load it with transformers, call save_pretrained(FOLDER), and name that folder"
        )
    raise InputError(f"{source} has no weights: it has neither {WEIGHTS} nor {INDEX}")


def has_tokenizer(names: Collection[str]) -> bool:
    return any(name in names for name in VOCABULARIES)


def parse(content: bytes, where: str) -> dict[str, Any]:
    try:
        value = json.loads(content)
    except ValueError as error:
        raise InputError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{where} should hold a JSON object")
    return value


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
        choose(answer.names, weights, source)
        return answer
    for snapshot in _at_hand(name, revision, store):
        has_weights = WEIGHTS in snapshot.names or INDEX in snapshot.names
        if has_tokenizer(snapshot.names) and (has_weights or not weights):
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
        if CONFIG in names:  # Tells a gated model early, and lets the hub's cache resolve this revision offline.
            hf_hub_download(name, CONFIG, revision=revision, etag_timeout=_TIMEOUT_SECONDS)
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
    for file in (CONFIG, *VOCABULARIES):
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


def find(source: str, weights: bool) -> list[InputFile]:
    """The files to take. A checkpoint's weights stand as one entry, which is its manifest."""
    folder = Folder(source.rstrip("/"))
    if lock := Lock.read(folder.url).steps:
        folder = _of_run(folder.url, lock.get("export", {}).get("fingerprint"))
    manifest = folder.read_json(MANIFEST)
    if isinstance(manifest, dict) and "tensors" in manifest:
        return _of_checkpoint(folder, weights)
    if isinstance(manifest, dict) and "fingerprint" in manifest and (result := Result.open(folder.url)):
        # Its own checksums, which are the same on a disk and in a bucket.
        chosen = [result.files[name] for name in choose(result.files, weights, source)]
        return [InputFile(file.url, file.size, file.checksum) for file in chosen]
    if not any(folder.exists(name) for name in (CONFIG, *VOCABULARIES)):
        if "/checkpoints/step-" in folder.url:
            raise InputError(f"{source} is no kept checkpoint; `checkpoints list RUN` shows those")
        raise InputError(f"{source} is no model, export, run or checkpoint: it has no {CONFIG}")
    names = choose(folder.names(), weights, source)
    return [file for name in names for file in find_files(folder.url_of(name))]


def training_of(checkpoint: Folder) -> Folder:
    return Folder(checkpoint.url.rsplit("/", 2)[0])


def _of_run(run: str, export: str | None) -> Folder:
    if export and (result := Result.open(step_url(run.rsplit("/", 2)[0], "export", export))):
        return Folder(result.url)
    training = find_training(run)
    if result := Result.open(training.url):
        return checkpoint_folder(training, result.summary["steps"])
    raise InputError(f"{run} has not finished training. Name one of the checkpoints that `checkpoints list` shows")


def _of_checkpoint(folder: Folder, weights: bool) -> list[InputFile]:
    model = training_of(folder) / MODEL_FILES
    contents = {name: model.read(name) for name in model.names()}
    found = [InputFile(model.url_of(name), len(data), checksum(data)) for name, data in contents.items()]
    if weights:
        parts = sorted(file.checksum for file in Checkpoint(folder).files.values())
        found.append(InputFile(folder.url_of(MANIFEST), 0, checksum(json.dumps(parts).encode())))
    return found
