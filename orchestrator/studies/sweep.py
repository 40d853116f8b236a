"""Plans and runs a sweep: first the data that arms share, then the arms in parallel."""

from __future__ import annotations

import logging
import queue
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from orchestrator.config.schema import Config, train_settings
from orchestrator.config.validation import require_files
from orchestrator.errors import InputError, OrchestratorError, StoppedError
from orchestrator.pipeline.planning import blaming
from orchestrator.pipeline.running import Run, _ray_cluster
from orchestrator.steps.job import Compute, Progress, run_concurrently
from orchestrator.steps.process import interruptible, uninterruptible
from orchestrator.steps.step import Step
from orchestrator.store import lease
from orchestrator.store.filesystem import first_contact
from orchestrator.store.folder import Folder
from orchestrator.studies.analysis import write_record, write_report
from orchestrator.studies.arms import Arm, Arms
from orchestrator.studies.design import Study, confounders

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


def forecast_study(study: Study) -> dict[str, Any]:
    from orchestrator.training.estimates import size_up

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
        "warnings": [*study.protocol.warnings, *confounders(study), *too_large],
    }
