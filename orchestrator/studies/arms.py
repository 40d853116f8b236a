"""The runs of a study, what the store holds of each, and scoring them on one held-out text."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from orchestrator.config.schema import Config, train_settings
from orchestrator.config.tokenizer import TokenizerConfig, TokensConfig
from orchestrator.errors import InputError
from orchestrator.pipeline.fingerprints import record_of
from orchestrator.pipeline.planning import Planned, blaming, make_plan
from orchestrator.pipeline.running import Run
from orchestrator.steps.job import Compute, Progress
from orchestrator.steps.step import MANIFEST, MANIFEST_FORMAT, Result, Step, step_url
from orchestrator.store.cache import view_tensors
from orchestrator.store.folder import Folder, downloaded
from orchestrator.studies.design import Study, Variant

KIND = "held_out"

_MOST_CHARACTERS, _DOCUMENT_CHARACTERS = 500_000, 20_000
_MASK_RATE, _TOKENS_AT_ONCE = 0.15, 4096


@dataclass(frozen=True)
class Scoring:
    """Scores one arm's export on the study's held-out text."""

    corpus: Result
    share: float
    """Of the corpus's documents, those are used that a `tokens` stage with this share and `data_seed` holds out."""
    data_seed: int
    length: int
    tokenizer: Result
    tokens: Result
    export: Result
    causal: bool

    @property
    def record(self) -> dict[str, Any]:
        settings = {"share": self.share, "data_seed": self.data_seed, "length": self.length}
        needs = [result.manifest["fingerprint"] for result in (self.corpus, self.export)]
        return record_of(Step(KIND, "evaluate", KIND, 1, settings, build=""), needs, [], 1)

    def url_in(self, store: str) -> str:
        return step_url(store, KIND, self.record["fingerprint"])

    def build(self, store: str, compute: Compute, progress: Progress) -> None:
        """The result is its manifest alone, so it needs no lease."""
        progress.begin("scoring on the held-out text")
        summary = compute.call(self, 1, lambda: progress.update(0))
        manifest = {"format": MANIFEST_FORMAT, **self.record, "summary": summary, "files": {}}
        Folder(self.url_in(store)).write_json(MANIFEST, manifest)

    def __call__(self) -> dict[str, float | None]:
        import torch

        from orchestrator.data.shards import STATISTICS
        from orchestrator.report.examples import load_language_model
        from orchestrator.tokenization.encoder import Marker
        from orchestrator.tokenization.text import Vocabulary

        vocabulary = Vocabulary(**self.tokenizer.summary["vocabulary"])
        texts, marker = (
            list(held_out_texts(self.corpus, self.share, self.data_seed)),
            Marker(self.tokenizer.files, vocabulary),
        )
        documents = [marker(text, "") for text in texts]
        tokens = np.concatenate([[vocabulary.sep], *(document.tokens for document in documents)]).astype(np.int64)
        words = np.cumsum(np.concatenate([[True], *(document.word_starts for document in documents)]))
        rows = self._next_tokens(tokens) if self.causal else self._masked_words(tokens, words, vocabulary)
        counts = view_tensors(self.tokens.files[STATISTICS].read())["counts"] + 1
        device, loss, labelled = "cuda" if torch.cuda.is_available() else "cpu", 0.0, []
        with downloaded(self.export.files) as scratch, torch.no_grad():
            model = load_language_model(scratch).to(device)
            for inputs, labels in _batches(list(rows), max(1, _TOKENS_AT_ONCE // self.length)):
                logits, wanted = model(input_ids=torch.tensor(inputs, device=device)).logits, labels >= 0
                targets = torch.tensor(labels[wanted], device=device)
                chosen = logits[torch.tensor(wanted, device=device)].float()
                loss += torch.nn.functional.cross_entropy(chosen, targets, reduction="sum").item()
                labelled += labels[wanted].tolist()
        if not labelled or not math.isfinite(loss):
            return {}
        return {
            "held_out_loss": loss / len(labelled),
            "unigram_loss": float(-np.log(counts[labelled] / counts.sum()).mean()),
            "bits_per_byte": loss / math.log(2) / len("".join(texts).encode()) if self.causal else None,
        }

    def _next_tokens(self, tokens: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, len(tokens) - 1, self.length):
            window = tokens[start : start + self.length + 1]
            yield window[:-1], window[1:]

    def _masked_words(
        self, tokens: np.ndarray, words: np.ndarray, vocabulary: Any
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        hidden = np.random.default_rng(0).random(words[-1] + 1)[words] < _MASK_RATE
        hidden &= ~np.isin(tokens, vocabulary.special)
        inputs, labels = np.where(hidden, vocabulary.mask, tokens), np.where(hidden, tokens, -1)
        for start in range(1, len(tokens), self.length - 2):
            part = slice(start, start + self.length - 2)
            yield np.r_[vocabulary.cls, inputs[part], vocabulary.sep], np.r_[-1, labels[part], -1]


def held_out_texts(corpus: Result, share: float, data_seed: int) -> Iterator[str]:
    from orchestrator.tokenization.build import read_documents

    shards = corpus.files_under("documents/")
    for shard in shards[:: -(-len(shards) * _DOCUMENT_CHARACTERS // _MOST_CHARACTERS)]:
        texts = read_documents(shard, "text")["text"]
        draws = sorted((xxhash.xxh3_64_intdigest(text.encode(), data_seed) / 2**64, text) for text in texts)
        chosen = [text for draw, text in draws if draw < share]
        room = max(_MOST_CHARACTERS // len(shards), _DOCUMENT_CHARACTERS)
        longest = max(room // max(len(chosen), 1), _DOCUMENT_CHARACTERS)
        for text in chosen:
            if room > 0:
                yield (taken := text[:longest])
                room -= len(taken)


def has_text(task: tuple[Result, float, int]) -> bool:
    return any(held_out_texts(*task))


def _batches(rows: list[tuple[np.ndarray, np.ndarray]], size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The last row may be shorter, so it goes alone and nothing is padded."""
    whole = rows[:-1]
    for batch in filter(None, [*(whole[start : start + size] for start in range(0, len(whole), size)), rows[-1:]]):
        yield np.stack([inputs for inputs, _ in batch]), np.stack([labels for _, labels in batch])


def _held_out_by(study: Study) -> tuple[float, int]:
    """The share of the documents that arms are scored on, and the seed that chooses them."""
    first = study.variants[0].config
    return 1.0 if study.held_out else (first.tokens or TokensConfig()).validation_share, first.data_seed


class Arm:
    """One variant with one seed."""

    def __init__(self, arms: Arms, variant: Variant, config: Config) -> None:
        self._arms, self.variant, self.config = arms, variant, config
        self.refresh()

    def refresh(self) -> None:
        self.run = Run(self.config, restart=self._arms.restart)

    @property
    def address(self) -> str:
        return self.config.run_url

    @property
    def inputs(self) -> dict[str, list[str]]:
        """The digests of each source's files, by what the source names."""
        steps, sources = self.run.plan.steps.values(), self.config.corpus.sources if self.config.corpus else []
        names = [source.model_dump_json(exclude={"sample", "weight", "max_bytes"}) for source in sources]
        return {
            names[one.step.argument]: [file.digest for file in one.inputs]
            for one in steps
            if one.step.kind == "extract"
        }

    @property
    def scoring(self) -> Scoring | None:
        """None where the arm's own validation serves, and until it has been exported."""
        study, text = self._arms.study, self._arms.text
        tokenizer, tokens, train, export = (
            self.run.plan.steps[name].result for name in ("tokenizer", "tokens", "train", "export")
        )
        if not (study.protocol.scores_apart and text and tokenizer and tokens and train and export):
            return None
        length = min(train_settings(variant.config).sequence_length for variant in study.variants)
        causal = (train.summary.get("objective") or self.config.objective_kind) == "clm"
        return Scoring(text, *_held_out_by(study), length, tokenizer, tokens, export, causal)

    @property
    def lacks_score(self) -> bool:
        scoring, store = self.scoring, self.config.store
        return self._arms.study.protocol.scores_apart and not (scoring and Result.open(scoring.url_in(store)))

    @property
    def is_finished(self) -> bool:
        return not self.run.plan.missing and not self.lacks_score


class Arms:
    """All the runs of a study, each planned against the store."""

    def __init__(self, study: Study, restart: bool) -> None:
        self.study, self.restart = study, restart
        self.refresh()

    def __iter__(self) -> Iterator[Arm]:
        return iter(self._arms)

    def refresh(self) -> None:
        """Looks at the store again."""
        study, seeds = self.study, self.study.protocol.seeds
        first = make_plan(study.arm(study.variants[0], seeds[0]), restart=self.restart)
        self._of_text = make_plan(study.held_out) if study.held_out else first
        self.text = self._of_text.steps["corpus"].result
        tokenizer = first.steps["tokenizer"].result if study.protocol.shares_tokenizer else None
        self._arms = []
        for variant in study.variants:
            for seed in seeds:
                config = study.arm(variant, seed)
                if tokenizer and variant is not study.variants[0]:
                    config = config.model_copy(
                        update={"tokenizer": TokenizerConfig.choose("unigram", {"from": tokenizer.url})}
                    )
                self._arms.append(Arm(self, variant, config))

    @property
    def missing(self) -> list[Planned]:
        """Each once. Until the shared tokenizer exists, the arms that will take it are planned with their own."""
        plans = [self._of_text, *(arm.run.plan for arm in self)]
        return list({planned.url: planned for plan in plans for planned in plan.missing}.values())

    def pin(self) -> None:
        """So that an arm which starts days later, or in another job, gets the same input files as the others."""
        self.refresh()
        for arm in self:  # Also a finished one, or a new file would have it trained again.
            arm.run.pin()
        self.restart = False  # The old locks are given up, and these are to be kept to.

    def release(self, arms: Iterable[Arm]) -> None:
        for arm in arms:
            arm.run.release()

    def holds_text_out(self, compute: Compute) -> bool:
        if (text := self.text) is None:
            return True
        return all(found for _, found in compute.map(has_text, [(text, *_held_out_by(self.study))]))

    def check(self) -> None:
        """Raises what can be known to be wrong before a cluster starts."""
        if len({"corpus" in arm.run.plan.kept for arm in self}) > 1:
            cause = "an earlier release built the corpus of some arms, and this one would give the others another"
            raise InputError(f"{cause}. Go back to the seeds and variants that the sweep had, or pass --restart")
        checked, inputs = set(), dict[str, list[str]]()
        for arm in self:
            if any(inputs.setdefault(source, digests) != digests for source, digests in arm.inputs.items()):
                cause = "the input files have changed since this sweep began, so its arms would get different corpora"
                raise InputError(f"{cause}. Put them back to resume, or pass --restart to begin again with these")
            if not self.restart and (warning := arm.run.plan.abandoned_work()):
                raise InputError(warning)
            if id(arm.variant) not in checked and arm.run.plan.missing:
                checked.add(id(arm.variant))
                with blaming(arm.config):
                    for planned in arm.run.plan.missing:
                        planned.step.check()
