"""The `tokenizer` stage: learns a vocabulary from a sample of the corpus, or adopts a pretrained one."""

from __future__ import annotations

import json
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.config.tokenizer import TokenizerConfig
from orchestrator.errors import InputError, OrchestratorError
from orchestrator.steps.job import WORK, Job, Progress
from orchestrator.steps.pages import spread
from orchestrator.steps.step import Result
from orchestrator.store.folder import Folder, StoredFile, downloaded
from orchestrator.tokenization.conversion import ORIGIN
from orchestrator.tokenization.encoder import count_words, open_encoder
from orchestrator.tokenization.text import SPELLINGS, Vocabulary


def read_documents(shard: StoredFile, *columns: str) -> dict[str, list[Any]]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    file = ParquetFile(pyarrow.BufferReader(shard.read()))
    return file.read([name for name in columns if name in file.schema_arrow.names], use_threads=False).to_pydict()


# SentencePiece passes over long lines in silence, so they are cut, before a space where there is one.
_LINE = re.compile(r"[^\n]{1,1000}(?= |\n|\Z)|[^\n]{1,1000}")
_PROBE_CHARACTERS, _PROBE_DOCUMENT_CHARACTERS = 200_000, 2000
_SAMPLED_SHARDS = 2048


@dataclass(frozen=True)
class Sample:
    texts: list[StoredFile]
    probes: list[StoredFile]
    """JSON: the beginnings of some documents, by language."""


def draw_sample(job: Job, size: int, exponent: float = 1) -> Sample:
    """About `size` bytes of lines, or as many as the corpus has."""
    corpus = job.needs["corpus"]
    # Of a large corpus, enough shards to hold the sample several times over.
    shards = spread(corpus.shards, max(_SAMPLED_SHARDS, 4 * size * len(corpus.shards) // corpus.summary["bytes_out"]))
    sizes = [shard["bytes"] for shard in shards]
    tasks = [(index, corpus.shard_file(shard)) for index, shard in enumerate(shards)]
    by_language: Counter[str] = Counter()
    if exponent != 1:
        for task in job.map("weighing languages", _weigh, tasks, sizes=sizes, unit="bytes"):
            by_language.update(task.value)
    drawing = _Drawing(
        min(size / sum(sizes), 1),
        language_weights(by_language, exponent),
        _PROBE_CHARACTERS // len(shards),
        job.config.data_seed,
    )
    done = job.map("sampling", drawing, tasks, sizes=sizes, unit="bytes")
    files = [file for task in done for file in task.files.values()]
    return Sample(*([file for file in files if file.url.endswith(ending)] for ending in (".txt", ".json")))


def language_weights(sizes: Mapping[str, int], exponent: float) -> dict[str, float]:
    """What each language's text is multiplied by, so that its share is p^exponent / Σ p^exponent."""
    total, damped = sum(sizes.values()), sum(size**exponent for size in sizes.values() if size)
    return {language: size**exponent / damped * total / size for language, size in sizes.items() if size}


def _weigh(task: tuple[int, StoredFile], output: Folder) -> dict[str, int]:
    documents = read_documents(task[1], "text", "language")
    sizes: Counter[str] = Counter()
    for text, language in zip(documents["text"], documents["language"], strict=True):
        sizes[language] += len(text.encode())
    return sizes


@dataclass(frozen=True)
class _Drawing:
    share: float
    weights: dict[str, float]
    probe_characters: int
    seed: int

    def __call__(self, task: tuple[int, StoredFile], output: Folder) -> None:
        index, shard = task
        documents = read_documents(shard, "text", "language")
        texts, languages = documents["text"], documents["language"]
        random = np.random.default_rng([self.seed, index])
        lines = [_LINE.findall(text) for text in texts]
        wanted = np.repeat([self.share * self.weights.get(name, 1) for name in languages], list(map(len, lines)))
        copies = np.ceil(wanted - random.random(len(wanted))).astype(int)
        flat = [line for document in lines for line in document]
        chosen = np.repeat(np.arange(len(flat)), copies)
        if copies.max(initial=0) > 1:  # A long stretch that recurs takes SentencePiece quadratic time.
            random.shuffle(chosen)
        output.write(f"{WORK}/sample/{index}.txt", "\n".join(flat[line] for line in chosen).encode())

        probe: dict[str, list[str]] = defaultdict(list)
        taken: Counter[str] = Counter()
        for row in random.permutation(len(texts)):
            if taken[languages[row]] <= self.probe_characters:
                probe[languages[row]].append(texts[row][:_PROBE_DOCUMENT_CHARACTERS])
                taken[languages[row]] += len(probe[languages[row]][-1])
        output.write_json(f"{WORK}/sample/{index}.json", probe)


def measure(
    files: Mapping[str, StoredFile], vocabulary: Vocabulary, probes: list[StoredFile]
) -> dict[str, dict[str, float]]:
    cut = open_encoder(files, vocabulary)
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for probe in probes:
        for language, texts in json.loads(probe.read()).items():
            for text in texts:
                ids = cut(text).ids
                unknown = int((ids == vocabulary.unk).sum())
                totals[language].update(words=count_words(text), pieces=len(ids), unknown=unknown)
    return {
        language: {
            "pieces_per_word": total["pieces"] / total["words"],
            "unknown_rate": total["unknown"] / total["pieces"],
            "words": total["words"],
        }
        for language, total in sorted(totals.items(), key=lambda entry: (-entry[1]["words"], entry[0]))
        if total["words"] and total["pieces"]
    }


def warnings_of(languages: Mapping[str, Mapping[str, float]]) -> list[str]:
    return [
        f"tokenizer: {figures['unknown_rate']:.0%} of the pieces of '{language}' text are unknown"
        for language, figures in languages.items()
        if figures["unknown_rate"] >= 0.02 and figures["words"] >= 1000
    ]


_OF_THE_MODEL = ("config.json", "generation_config.json", "model.safetensors.index.json", "knowledge.tensors")


def adopt_tokenizer(job: Job) -> dict[str, Any]:
    pretrained = job.needs[job.step.needs[0].name]
    key = "tokenizer.pretrained" if job.config.tokenizer and job.config.tokenizer.pretrained else "model.pretrained"
    probes = draw_sample(job, size=0).probes if "corpus" in job.needs else []
    summary = job.call("loading and measuring", partial(_adopt, pretrained, key), probes).value
    for warning in warnings_of(summary["languages"]):
        job.progress.note(warning)
    return summary


def load_tokenizer(folder: str, source: str, key: str) -> Any:
    """`folder` has the files of `source`, which the setting `key` names."""
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Each tokenizer class fails in its own way.
        cause = " ".join(str(error).replace(folder, source).split())
        raise InputError(f"the tokenizer of {source} does not load: {cause:.300}", key) from None
    if not getattr(tokenizer, "is_fast", False):
        raise InputError(f"{source} has a {type(tokenizer).__name__}, which the tokenizers library cannot run", key)
    return tokenizer


def tokenizer_of(model: Result) -> Any:
    """That of `model.pretrained`, from the step that brought it in."""
    with downloaded(model.files, with_weights=False) as scratch:
        return load_tokenizer(scratch, model.summary["source"], "model.pretrained")


def _adopt(pretrained: Result, key: str, probes: list[StoredFile], output: Folder) -> dict[str, Any]:
    origin = {name: pretrained.summary.get(name) for name in ("source", "commit")}
    with downloaded(pretrained.files, with_weights=False) as scratch:
        tokenizer = load_tokenizer(scratch, str(origin["source"]), key)
        # Without files, a model's tokenizer class comes up with its special tokens alone.
        vocabulary = vocabulary_of(tokenizer, key)
        if vocabulary.size <= len(vocabulary.special) + 1:
            raise InputError(f"{origin['source']} has no tokenizer; name one in tokenizer.pretrained", key)
        # transformers builds its pipeline from the class, so the published tokenizer.json may differ or be absent.
        tokenizer.save_pretrained(scratch)
        for path in sorted(Path(scratch).iterdir()):
            if path.is_file() and path.name not in _OF_THE_MODEL:
                output.write(path.name, path.read_bytes())
    output.write_json(ORIGIN, {"format": 1, **origin})
    languages = measure(output.written, vocabulary, probes)
    return {"vocabulary": asdict(vocabulary), "languages": languages, "pretrained": origin}


def vocabulary_of(tokenizer: Any, key: str | None = None) -> Vocabulary:
    """What training needs to know of a transformers tokenizer."""
    numbers = tokenizer.get_vocab()
    size = max(numbers.values()) + 1
    roles = {role: getattr(tokenizer, f"{role}_token_id") for role in SPELLINGS}
    ends = [number for number in (tokenizer.eos_token_id, roles["sep"], roles["unk"]) if number is not None]
    if not ends:
        raise InputError("the tokenizer has no special token that could end a document", key)
    roles = {role: ends[0] if number is None and role != "mask" else number for role, number in roles.items()}
    sentinels = 0
    while numbers.get(f"<extra_id_{sentinels}>") == size - 1 - sentinels:
        sentinels += 1
    added = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    others = {*added, *tokenizer.all_special_ids} - {*roles.values(), *range(size - sentinels, size)}
    return Vocabulary(size, **roles, sentinels=sentinels, others=tuple(sorted(others)))


_SECONDS_BETWEEN_TICKS = 1.0


def train_tokenizer(job: Job) -> dict[str, Any]:
    settings = job.config.tokenizer or TokenizerConfig.default()
    sample = draw_sample(job, settings.sample_bytes, settings.language_exponent)
    size = sum(file.size for file in sample.texts)
    with _ticking(job.progress, f"{settings.vocab_size:,} {settings.kind} pieces from {size / 1e6:,.1f} MB"):
        learn = partial(_learn, settings, job.needs.get("pretrained"))
        summary = job.call("learning and measuring pieces", learn, sample).value
    for warning in warnings_of(summary["languages"]):
        job.progress.note(warning)
    return summary | {"sample_bytes": size}


@contextmanager
def _ticking(progress: Progress, detail: str) -> Iterator[None]:
    """The trainers work for minutes and cannot be asked how far they are, so this tells that they still do."""
    is_over = threading.Event()

    def tick() -> None:
        with suppress(OrchestratorError):  # The thread that waits for the work deals with a request to stop.
            while not is_over.wait(_SECONDS_BETWEEN_TICKS):
                progress.update(0, detail)

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        is_over.set()
        ticker.join()


def _learn(settings: TokenizerConfig, model: Result | None, sample: Sample, output: Folder) -> dict[str, Any]:
    text = "\n".join(file.read().decode() for file in sample.texts)
    pretrained = tokenizer_of(model).backend_tokenizer if model else None
    for name, content in settings.learn_files(text, pretrained).items():
        output.write(name, content)
    vocabulary = Vocabulary(settings.vocab_size, sentinels=settings.sentinels)
    return {"vocabulary": asdict(vocabulary), "languages": measure(output.written, vocabulary, sample.probes)}
