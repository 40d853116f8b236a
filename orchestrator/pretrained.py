"""Finds a pretrained model on the Hugging Face hub, in a folder or in a run, and copies it into the store.

A second step moves it to a new vocabulary.
"""

from __future__ import annotations

import json
import re
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from orchestrator.checkpoints.catalog import MODEL_FILES, checkpoint_folder, training_of
from orchestrator.checkpoints.reader import Checkpoint, write_model_folder
from orchestrator.config.section import is_hub_name
from orchestrator.errors import InputError, StoppedError
from orchestrator.steps.job import Job
from orchestrator.steps.process import heavy_imports
from orchestrator.steps.step import MANIFEST, Lock, Result, Step, StoredRun, recorded_files
from orchestrator.store.failures import causes, is_busy, status_of
from orchestrator.store.filesystem import first_contact, retried, retry_for, without_secrets
from orchestrator.store.folder import Folder, StoredFile, checksum
from orchestrator.store.inputs import InputFile, find_files, open_input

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
POOLING_FILES = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
)
"""What sentence-transformers adds to a model's folder."""
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_UNSAFE = (".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack")


def choose(names: Collection[str], weights: bool, source: str, pooling: bool = False) -> list[str]:
    """The files to take from a model that has `names`, sorted, and then any that say how it pools."""
    if pooling:
        return [*choose(names, weights, source), *(name for name in POOLING_FILES if name in names)]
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
class HubSnapshot:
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
            return Path(retried(self.as_input.url, partial(hf_hub_download, self.name, file, revision=self.commit)))
        except Exception as error:  # The hub's client lets the errors of its transports through.
            if refusal := _refusal(error):
                raise InputError(f"{self.name}: {refusal}") from None
            raise StoppedError(f"{self.name}: the download of {file} failed: {error}") from None


def split(source: str) -> tuple[str, str]:
    name, _, revision = source.partition("@")
    return name, revision or "main"


def resolve(source: str, store: str, weights: bool, pooling: bool = False) -> HubSnapshot:
    name, revision = split(source)
    answer = _on_hub(name, revision, time.monotonic() // _SECONDS_TO_REMEMBER)
    if isinstance(answer, HubSnapshot):
        choose(answer.names, weights, source)
        return answer
    for snapshot in _at_hand(name, revision, store, pooling):
        has_weights = WEIGHTS in snapshot.names or INDEX in snapshot.names
        if has_tokenizer(snapshot.names) and (has_weights or not weights):
            return snapshot
    if isinstance(answer, StoppedError):
        raise answer
    cause = answer or (
        "the Hugging Face hub cannot be reached, and neither the store nor the hub's cache holds this model"
        f"{' with what says how it pools' * pooling}. Run or submit once from a machine that reaches the hub"
    )
    raise InputError(f"{source} is no folder, and {cause}")


@cache
def _on_hub(name: str, revision: str, period: float) -> HubSnapshot | str | StoppedError | None:
    """The model, the hub's refusal, its being busy, or None for silence. A study asks for each arm, so all are kept."""
    from huggingface_hub import hf_hub_download, model_info

    def ask() -> HubSnapshot:
        info = model_info(name, revision=revision, timeout=_TIMEOUT_SECONDS)
        names = tuple(file.rfilename for file in info.siblings or ())
        if CONFIG in names:  # Tells a gated model early, and lets the hub's cache resolve this revision offline.
            hf_hub_download(name, CONFIG, revision=revision, etag_timeout=_TIMEOUT_SECONDS)
        return HubSnapshot(name, str(info.sha), names)

    try:
        with retry_for(0, if_busy=_TIMEOUT_SECONDS):
            return retried(f"hf://{name}", ask)
    except Exception as error:  # The hub's client lets the errors of its transports through.
        if not is_busy(error):
            return _refusal(error)
        busy = StoppedError(f"{name}: the Hugging Face hub is busy (HTTP {status_of(error)})")
        busy.__cause__ = error
        return busy


def _at_hand(name: str, revision: str, store: str, pooling: bool) -> Iterator[HubSnapshot]:
    """With `pooling`, no copy that may have left those files behind: the model would pass for one that has none."""
    from huggingface_hub import try_to_load_from_cache

    folder = Folder(store) / KIND
    results = [result for entry in folder.subfolders() if (result := Result.open(folder.url_of(entry)))]
    copies = [result for result in results if result.summary.get("name") == name]
    copies = [result for result in copies if result.manifest["settings"].get("pooling") or not pooling]
    copies.sort(key=lambda result: result.manifest["finished"], reverse=True)
    stored = [(HubSnapshot(name, copy.summary["commit"], tuple(copy.files), copy), copy.summary) for copy in copies]
    yield from (snapshot for snapshot, summary in stored if revision in (summary["revision"], summary["commit"]))
    for file in POOLING_FILES[:1] if pooling else (CONFIG, *VOCABULARIES):
        if isinstance(cached := try_to_load_from_cache(name, file, revision=revision), str):
            root = Path(cached).parent
            yield HubSnapshot(name, root.name, tuple(str(path.relative_to(root)) for path in root.rglob("*")))
            break
    if revision == "main":  # A copy that was first asked for by its commit has served this name since.
        yield from (snapshot for snapshot, summary in stored if _COMMIT.fullmatch(summary["revision"]))


def _refusal(error: Exception) -> str | None:
    """The hub's answer in words, or None when it gave none."""
    from huggingface_hub import errors

    if any(isinstance(cause, errors.RevisionNotFoundError) for cause in causes(error)):
        return "the Hugging Face hub has that model, but no such revision of it"
    if any(isinstance(cause, errors.GatedRepoError) for cause in causes(error)):
        return "the model is gated: accept its terms on the Hugging Face hub, and set HF_TOKEN"
    if status_of(error) in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return "the Hugging Face hub offers no such model. Check the spelling, or set HF_TOKEN if it is private"
    return None


def find(source: str, weights: bool, pooling: bool = False) -> list[InputFile]:
    """The files to take. A checkpoint's weights stand as one entry, which is its manifest."""
    folder = Folder(source.rstrip("/"))
    if Lock.read(folder.url).steps:
        folder = _of_run(StoredRun.open(folder.url))
    manifest = folder.read_json(MANIFEST)
    if isinstance(manifest, dict) and "tensors" in manifest:
        return _of_checkpoint(folder, weights)
    if isinstance(manifest, dict) and "fingerprint" in manifest and (result := Result.open(folder.url)):
        # Its own checksums, which are the same on a disk and in a bucket.
        chosen = [result.files[name] for name in choose(result.files, weights, source, pooling)]
        return [InputFile(file.url, file.size, file.checksum) for file in chosen]
    if not any(folder.exists(name) for name in (CONFIG, *VOCABULARIES)):
        if "/checkpoints/step-" in folder.url:
            raise InputError(f"{source} is no kept checkpoint; `checkpoints list RUN` shows those")
        raise InputError(f"{source} is no model, export, run or checkpoint: it has no {CONFIG}")
    names = choose(folder.names(), weights, source, pooling)
    return [file for name in names for file in find_files(folder.url_of(name))]


def _of_run(run: StoredRun) -> Folder:
    if export := run.result("export"):
        return Folder(export.url)
    if training := Result.open(run.training.url):
        return checkpoint_folder(run.training, training.summary["steps"])
    raise InputError(f"{run.url} has not finished training. Name one of the checkpoints that `checkpoints list` shows")


def _of_checkpoint(folder: Folder, weights: bool) -> list[InputFile]:
    model = training_of(folder) / MODEL_FILES
    contents = {name: model.read(name) for name in model.names()}
    found = [InputFile(model.url_of(name), len(data), checksum(data)) for name, data in contents.items()]
    if weights:
        parts = sorted(file.checksum for file in Checkpoint(folder).files.values())
        found.append(InputFile(folder.url_of(MANIFEST), 0, checksum(json.dumps(parts).encode())))
    return found


def pretrained_step(name: str, source: str, config_key: str, stage: str, weights: bool = True, *, store: str) -> Step:
    """`source` is the `Pretrained` value of the setting `config_key`. The result loads with `from_pretrained`."""
    return Step(
        name=name,
        stage=stage,
        kind=KIND,
        version=1,
        settings={"weights": weights} | ({"name": split(source)[0]} if is_hub_name(source) else {}),
        build="orchestrator.pretrained:build",
        find_inputs=partial(_find_inputs, source, config_key, store, weights),
        argument=(str(source), config_key),
        config_key=config_key.rpartition(".")[0],
    )


def with_pooling(step: Step, store: str) -> Step:
    """A second copy of a model, with sentence-transformers' files. Adding those to the first would change its name."""
    if step.kind != KIND:
        return step
    source, key = step.argument
    finder = partial(_find_inputs, source, key, store, weights=True, pooling=True)
    settings = {**step.settings, "pooling": True}
    return replace(
        step, name=f"{step.name}.pooling", stage="evaluate", settings=settings, needs=(step,), find_inputs=finder
    )


def _find_inputs(source: str, config_key: str, store: str, weights: bool, pooling: bool = False) -> list[InputFile]:
    with _blaming(source, config_key):
        if is_hub_name(source):
            return [resolve(source, store, weights, pooling).as_input]
        return find(source, weights, pooling)


def config_of(source: str, store: str, config_key: str | None = None) -> dict[str, Any]:
    """A model's config.json. No weights are read."""
    with _blaming(source, config_key):
        if is_hub_name(source):
            snapshot = resolve(source, store, weights=False)
            if CONFIG in snapshot.names:
                with tempfile.TemporaryDirectory() as scratch:
                    return parse(snapshot.fetch(CONFIG, Path(scratch)).read_bytes(), source)
        else:
            for file in find(source, weights=False):
                if file.url.endswith(f"/{CONFIG}"):
                    with open_input(file.url) as stream:
                        return parse(stream.read(), file.url)
        raise InputError(f"{source} is no transformers model: it has no {CONFIG}")


@contextmanager
def _blaming(source: str, key: str | None) -> Iterator[None]:
    try:
        with first_contact(f"{source} cannot be read"):
            yield
    except InputError as error:
        raise InputError(str(error), key) from None


@dataclass(frozen=True)
class _CopyTask:
    source: str
    inputs: list[InputFile]
    weights: bool
    store: str
    pooling: bool


def build(job: Job) -> dict[str, Any]:
    """The summary has the `source`, the model's `config` (or None), and from the hub `name`, `revision`, `commit`."""
    source, key = job.step.argument
    task = _CopyTask(source, job.inputs, job.step.settings["weights"], job.config.store, "pooling" in job.step.settings)
    try:
        summary = {"source": without_secrets(source), "config": job.call("fetching a model", _fetch, task).value}
    except InputError as error:
        raise InputError(str(error), key) from None
    if is_hub_name(source):
        name, revision = split(source)
        summary |= {"name": name, "revision": revision, "commit": job.inputs[0].digest}
    return summary


def _fetch(task: _CopyTask, output: Folder) -> dict[str, Any] | None:
    if is_hub_name(task.source):
        _download(task, output)
    elif task.inputs[-1].url.endswith(f"/{MANIFEST}"):
        checkpoint = Folder(task.inputs[-1].url.removesuffix(f"/{MANIFEST}"))
        write_model_folder(training_of(checkpoint), Checkpoint(checkpoint), output)
    else:
        root = task.inputs[0].url.rpartition("/")[0]
        recorded = recorded_files(root)
        for file in task.inputs:
            _copy(file, file.url.removeprefix(f"{root}/"), recorded, output)
    settings = {
        name: parse(output.read(name), f"{task.source}: {name}")
        for name in (CONFIG, INDEX, "tokenizer_config.json")
        if name in output.written
    }
    for name, value in settings.items():
        if output.read(name)[:1] != b"{":  # An editor's byte order mark, at which transformers would stop.
            output.write(name, json.dumps(value, indent=1).encode())
    if missing := set(settings.get(INDEX, {}).get("weight_map", {}).values()) - set(output.written):
        raise InputError(f"{task.source} lacks {min(missing)}, which its {INDEX} names")
    if task.weights:
        _refuse_own_code(settings[CONFIG], task.source)
    return settings.get(CONFIG)


def _download(task: _CopyTask, output: Folder) -> None:
    snapshot = resolve(f"{split(task.source)[0]}@{task.inputs[0].digest}", task.store, task.weights, task.pooling)
    for name in choose(snapshot.names, task.weights, task.source, task.pooling):
        with (
            tempfile.TemporaryDirectory(prefix="orchestrator-pretrained-") as scratch,
            snapshot.fetch(name, Path(scratch)).open("rb") as stream,
            output.writing(name) as copy,
        ):
            shutil.copyfileobj(stream, copy)


def _copy(file: InputFile, name: str, recorded: dict[str, StoredFile], output: Folder) -> None:
    with open_input(file.url, wait=True) as stream, output.writing(name) as copy:
        shutil.copyfileobj(stream, copy)
    if name in recorded:
        recorded[name].compare(output.written[name].checksum)
    if output.written[name].checksum != file.digest and not file.is_unchanged():
        raise InputError(f"{file.url} is damaged, or has changed since this run began")


def _refuse_own_code(config: dict[str, Any], source: str) -> None:
    if "auto_map" not in config:
        return
    from transformers import CONFIG_MAPPING

    if config.get("model_type") not in CONFIG_MAPPING:
        raise InputError(
            f"{source} is a '{config.get('model_type')}', which transformers can load only by running the model's "
            "own code, and no such code is run"
        )


EMBEDDINGS = "embeddings"


def embeddings_step(pretrained: Step, tokenizer: Step, tokens: Step | None) -> Step:
    """Moves a model to the run's vocabulary. `tokens` tells it how common each new token is."""
    return Step(
        name=EMBEDDINGS,
        stage="train",
        kind=EMBEDDINGS,
        version=1,
        settings={},
        build="orchestrator.pretrained:build_embeddings",
        needs=(pretrained, tokenizer, tokens) if tokens else (pretrained, tokenizer),
    )


def build_embeddings(job: Job) -> dict[str, Any]:
    """The summary has the model's new `config`, and no more where the two vocabularies are the same."""
    summary = job.call("moving to the new vocabulary", _move, dict(job.needs)).value
    if "shared" in summary:
        size, old_size, shared = summary["config"]["vocab_size"], summary["old_size"], summary["shared"]
        job.progress.note(f"model.pretrained moves from {old_size:,} tokens to {size:,}, of which it knows {shared:,}")
    return summary


def _move(needs: Mapping[str, Result], output: Folder) -> dict[str, Any]:
    with heavy_imports():
        from orchestrator.models.new_vocabulary import move

    return move(needs, output)
