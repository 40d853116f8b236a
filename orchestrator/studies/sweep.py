"""Plans and runs a sweep: the data that arms share, the arms in parallel, and their scores on one held-out text."""

from __future__ import annotations

import logging
import math
import queue
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xxhash

from orchestrator.config.schema import Config, train_settings
from orchestrator.config.tokenizer import TokenizerConfig, TokensConfig
from orchestrator.config.validation import require_files
from orchestrator.errors import InputError, OrchestratorError, StoppedError
from orchestrator.pipeline.fingerprints import record_of
from orchestrator.pipeline.planning import Planned, blaming, make_plan
from orchestrator.pipeline.running import Run, _ray_cluster
from orchestrator.steps.job import Compute, Progress, run_concurrently
from orchestrator.steps.process import interruptible, uninterruptible
from orchestrator.steps.step import MANIFEST, MANIFEST_FORMAT, Result, Step, step_url
from orchestrator.store import lease
from orchestrator.store.filesystem import first_contact
from orchestrator.store.folder import Folder, downloaded
from orchestrator.studies.analysis import write_record, write_report
from orchestrator.studies.design import Study, Variant, confounders

KIND = "held_out"

_MOST_CHARACTERS, _DOCUMENT_CHARACTERS = 500_000, 20_000
_MASK_RATE, _TOKENS_AT_ONCE = 0.15, 4096


@dataclass(frozen=True)
class HeldOutScoring:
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

        from orchestrator.data.shards import token_counts
        from orchestrator.report.examples import load_language_model
        from orchestrator.tokenization.encoder import Marker
        from orchestrator.tokenization.text import Vocabulary

        vocabulary = Vocabulary(**self.tokenizer.summary["vocabulary"])
        texts = list(held_out_texts(self.corpus, self.share, self.data_seed))
        marker = Marker(self.tokenizer.files, vocabulary)
        documents = [marker(text, "") for text in texts]
        tokens = np.concatenate([[vocabulary.sep], *(document.tokens for document in documents)]).astype(np.int64)
        words = np.cumsum(np.concatenate([[True], *(document.word_starts for document in documents)]))
        rows = self._next_tokens(tokens) if self.causal else self._masked_words(tokens, words, vocabulary)
        counts = token_counts(self.tokens)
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
        self.run = Run(self.config, restart=self._arms.restart, extend=False)  # Arms all start from nothing.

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
    def scoring(self) -> HeldOutScoring | None:
        """None where the arm's own validation serves, and until it has been exported."""
        study, text = self._arms.study, self._arms.text
        tokenizer, tokens, train, export = (
            self.run.plan.steps[name].result for name in ("tokenizer", "tokens", "train", "export")
        )
        if not (study.protocol.scores_apart and text and tokenizer and tokens and train and export):
            return None
        length = min(train_settings(variant.config).sequence_length for variant in study.variants)
        causal = (train.summary.get("objective") or self.config.objective_kind) == "clm"
        return HeldOutScoring(text, *_held_out_by(study), length, tokenizer, tokens, export, causal)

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
        first = make_plan(study.arm(study.variants[0], seeds[0]), restart=self.restart, extend=False)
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


Work = Callable[[Compute, Progress], None]


def _width(least: int, compute: Compute) -> int:
    """How many trainings of `least` workers fit at once, when the cluster has grown as far as it will."""
    compute.make_room(0)
    capacity = compute.capacity()
    return max(capacity.ranks + capacity.coming_cpus, capacity.promised) // least


def run_arms(arms: Sequence[tuple[str, Work]], least: int, compute: Compute, progress: Progress) -> None:
    """An arm needs `least` workers. Its work raises only to stop the sweep, and then no other arm starts."""
    width = max(1, min(len(arms), _width(least, compute)))
    if width == 1:
        for number, (name, work) in enumerate(arms, 1):
            progress.note(f"run {number} of {len(arms)}: {name}")
            work(compute, progress)
        return

    parts: queue.SimpleQueue[Compute] = queue.SimpleQueue()
    for _ in range(width):
        parts.put(compute.part(width, least))

    def in_a_part(work: Work, own_progress: Progress) -> None:
        part = parts.get()
        try:
            work(part, own_progress)
        finally:
            parts.put(part)

    try:
        tasks = [(name, partial(in_a_part, work)) for name, work in arms]
        run_concurrently(f"sweep: {len(arms)} runs", tasks, width, progress)
    finally:
        with uninterruptible():
            while not parts.empty():
                parts.get().make_room(0)
            compute.make_room(0)


logger = logging.getLogger(__name__)


class Sweep:
    """One invocation of a study."""

    def __init__(self, study: Study, restart: bool = False, data_only: bool = False) -> None:
        """With `data_only` it stops before training, as a job on machines without GPUs does."""
        self.study, self.data_only = study, data_only
        self.arms = Arms(study, restart)
        self.failures: dict[str, Exception] = {}
        """By the address of the run."""

    @property
    def missing(self) -> list[Step]:
        """The steps to build. One that several arms need is listed once."""
        return [planned.step for planned in self.arms.missing]

    def execute(
        self,
        progress: Progress,
        cluster: Callable[[], AbstractContextManager[Compute]] = _ray_cluster,
        logging_to: Callable[[Folder], AbstractContextManager[None]] = lambda folder: nullcontext(),
    ) -> dict[str, Any]:
        """Returns what `sweep --json` prints, also when arms have failed. With nothing to build, no cluster starts."""
        folder = Folder(self.study.address)
        if self.arms.missing or any(arm.lacks_score for arm in self.arms):
            for arm in self.arms:
                require_files(arm.config)
            self.arms.check()
            with self._leased(folder):
                went_through = False
                try:
                    progress.begin("starting Ray")
                    with logging_to(folder), cluster() as compute, interruptible():
                        self._prepare(compute, progress)
                        if not self.data_only:
                            self._train(compute, progress)
                        went_through = True
                        self.raise_failures()  # For the log and `status`. The caller raises them after the report.
                except OrchestratorError:
                    if not went_through:
                        raise
                finally:
                    write_record(self.study, self.arms, self.failures)
        else:
            for arm in self.arms:  # An arm whose results other runs have built still needs an address.
                arm.run.execute(Progress())
            write_record(self.study, self.arms, {})
        write_report(folder.url)
        failed = {run: str(error) for run, error in self.failures.items()}
        return {"report": folder.url, "runs": [arm.address for arm in self.arms], "failed": failed}

    def raise_failures(self) -> None:
        errors, runs = list(self.failures.values()), len(list(self.arms))
        # The job that trains the other arms starts only if the one for the data succeeds.
        if len(errors) >= (runs if self.data_only else 1):
            kind = InputError if all(isinstance(error, InputError) for error in errors) else OrchestratorError
            lines = [f"{run}: {error}" for run, error in self.failures.items()]
            raise kind("\n  ".join([f"{len(errors)} of {runs} runs failed:", *lines]))

    @contextmanager
    def _leased(self, folder: Folder) -> Iterator[None]:
        def refuse(holder: str) -> None:
            raise InputError(f"{folder.url} is already being run by {holder}; wait for it, or change `name`")

        with ExitStack() as stack:
            with first_contact(f"{self.study.store} cannot be written", "store"):
                stack.enter_context(lease.hold(folder / "leases", refuse))
            yield

    def _prepare(self, compute: Compute, progress: Progress) -> None:
        self.arms.pin()
        try:
            self._build_data(compute, progress)
        except InputError:
            self.arms.release(self.arms)
            raise
        self.arms.pin()
        self.arms.release(arm for arm in self.arms if arm.address in self.failures)
        write_record(self.study, self.arms, self.failures)

    def _build_data(self, compute: Compute, progress: Progress) -> None:
        def build(config: Config, until: str) -> None:
            run = Run(config, until)
            if run.plan.missing:
                run.execute(progress, lambda: nullcontext(compute))
                if config is not self.study.held_out:
                    run.pin()

        if self.study.held_out:
            build(self.study.held_out, "corpus")
        if self.study.protocol.shares_tokenizer or self.study.protocol.scores_apart:
            build(next(iter(self.arms)).config, "tokenizer")  # Every arm rests on this, so its failure is the sweep's.
            self.arms.refresh()
        if self.study.protocol.scores_apart and not self.arms.holds_text_out(compute):
            raise InputError("no document is held out: raise tokens.validation_share, or name a text in `held_out`")
        for variant in self.study.variants:
            arms = [arm for arm in self.arms if arm.variant is variant]
            with self._isolating_failure(arms, progress):
                build(arms[0].config, "tokens")

    def _train(self, compute: Compute, progress: Progress) -> None:
        waiting = [arm for arm in self.arms if arm.address not in self.failures]
        for arm in waiting:
            if arm.is_finished:
                arm.run.execute(Progress())
        # Seed by seed, so that a sweep which is cut short has whole comparisons.
        seeds = self.study.protocol.seeds
        waiting = sorted((arm for arm in waiting if not arm.is_finished), key=lambda arm: seeds.index(arm.config.seed))
        least = max((workers.min for arm in waiting if (workers := train_settings(arm.config).workers)), default=1)
        run_arms([(arm.config.name, partial(self._run, arm)) for arm in waiting], least, compute, progress)

    def _run(self, arm: Arm, compute: Compute, progress: Progress) -> None:
        with self._isolating_failure([arm], progress):
            arm.refresh()
            arm.run.execute(progress, lambda: nullcontext(compute))
            if arm.lacks_score and arm.scoring:
                arm.scoring.build(self.study.store, compute, progress)

    @contextmanager
    def _isolating_failure(self, arms: list[Arm], progress: Progress) -> Iterator[None]:
        try:
            yield
        except StoppedError:
            raise
        except Exception as error:
            logger.exception("%s failed", arms[0].config.name)
            progress.note(f"{arms[0].config.name} failed, and the other runs go on: {error}")
            self.failures |= {arm.address: error for arm in arms}


def forecast_study(study: Study, sizes_warn: bool = True) -> dict[str, Any]:
    """With `sizes_warn`, an arm that is too large for this machine gets a warning."""
    from orchestrator.training.sizing import size_up

    arms = Arms(study, restart=False)
    arms.check()
    runs, sizes, builds = [], {}, dict[str, set[str]]()
    for arm in arms:
        plan, label = arm.run.plan, arm.variant.label
        if label not in sizes:
            with blaming(arm.config):
                sizes[label] = size_up(arm.config, {name: planned.result for name, planned in plan.steps.items()})
        entry = {"run": arm.address, "levels": arm.variant.levels, "seed": arm.config.seed, "cached": arm.is_finished}
        runs.append(entry | {key: sizes[label][key] for key in ("parameters", "steps", "tokens", "flops")})
        for stage, planned in plan.stages.items():
            is_borrowed = stage == "tokenizer" and study.protocol.shares_tokenizer
            builds.setdefault(stage, set())
            if planned.result is None and not (is_borrowed and arm.variant is not study.variants[0]):
                builds[stage].add(planned.url)
    too_large = [f"'{label}': {warning}" for label, size in sizes.items() for warning in size["warnings"]]
    return {
        "study": study.address,
        "parameters": runs[0]["parameters"],
        "metric": study.protocol.metric or study.protocol.loss,
        "stages": {stage: {"cached": not urls, "to_build": len(urls)} for stage, urls in builds.items()},
        "runs": runs,
        "warnings": [*study.protocol.warnings, *confounders(study), *too_large * sizes_warn],
    }
