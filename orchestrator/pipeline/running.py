"""Builds the missing steps of a plan, each under a lease."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import UTC, datetime
from functools import cache, partial
from pkgutil import resolve_name
from typing import Any

from orchestrator.config.schema import Config
from orchestrator.config.validation import require_files
from orchestrator.errors import DamagedError, InputError, StoppedError
from orchestrator.pipeline.checks import check_cluster, find_damage, withdraw
from orchestrator.pipeline.planning import Plan, Planned, blaming, make_plan, plan_alone, remarks_on, remarks_on_epochs
from orchestrator.steps.job import WORK, Compute, Job, Progress, run_concurrently
from orchestrator.steps.process import interruptible, release_of, uninterruptible
from orchestrator.steps.step import MANIFEST, MANIFEST_FORMAT, Lock, Result, Step, describe_files, step_url
from orchestrator.store import lease
from orchestrator.store.filesystem import first_contact, is_local
from orchestrator.store.folder import Folder

_LIBRARIES = ("pretrain-orchestrator", "ray", "torch", "deepspeed", "transformers", "sentencepiece", "trafilatura")
_SECONDS_BETWEEN_HEAD_STARTS = {True: 1, False: 30}
"""By whether the store is local."""


def build_step(
    config: Config,
    planned: Planned,
    needs: dict[str, Result],
    compute: Compute,
    progress: Progress,
    concurrency: int = 1,
) -> tuple[Result, bool]:
    """The result, and whether it was built here. Another driver may have been first."""
    step = planned.step
    say_once = cache(lambda holder: progress.note(f"{step.stage}: waiting for {holder}, which is building it too"))

    def wait(holder: str) -> None:
        say_once(holder)
        if step.concurrent:
            progress.update(0)  # No signal reaches this thread, so this is where it learns of a stop.

    with lease.hold(_leases(config, planned), wait) as fence:
        if finished := Result.open(planned.url):
            return finished, False
        output = Folder(planned.url, fence)
        output.abort_uploads()
        job = Job(
            config, step, output, needs, planned.inputs, compute, progress, concurrency, planned.record["version"]
        )
        summary = _build_mending(job)
        files = {name: file for name, file in output.written.items() if not name.startswith(f"{WORK}/")}
        manifest = {
            "format": MANIFEST_FORMAT,
            **planned.record,
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "libraries": {name: release_of(name) for name in _LIBRARIES},
            "summary": summary,
            "files": describe_files(files),
        }
        output.write_json(MANIFEST, manifest, exclusive=True)
        output.remove(WORK)
    return Result(planned.url, output.read_json(MANIFEST)), True


def _build_mending(job: Job) -> dict[str, Any]:
    """A damaged file that an earlier attempt left is removed, so that its task is done again."""
    removed = set()
    while True:
        try:
            return resolve_name(job.step.build)(job)
        except DamagedError as error:
            if job.step.grows and (parent := job.parent) and str(error.url).startswith(f"{parent.url}/"):
                raise InputError(f"{error}, and this run grows from it. --restart builds without it") from None
            is_own = str(error.url).startswith(f"{job.output.url}/")
            if job.step.stage not in ("corpus", "tokenizer", "tokens") or not is_own or error.url in removed:
                raise
            removed.add(error.url)
            job.output.remove(str(error.url).removeprefix(f"{job.output.url}/"))


def _leases(config: Config, planned: Planned) -> Folder:
    return Folder(step_url(f"{config.store.rstrip('/')}/leases", planned.step.kind, planned.fingerprint))


def waves(missing: list[Planned]) -> Iterator[list[Planned]]:
    """One step at a time, in order, except that those marked `concurrent` wait until they can all go together."""
    while missing:
        unbuilt = {planned.step.name for planned in missing}
        ready = [planned for planned in missing if unbuilt.isdisjoint(need.name for need in planned.step.needs)]
        wave = [planned for planned in ready if not planned.step.concurrent][:1] or ready
        yield wave
        missing = [planned for planned in missing if all(planned is not built for built in wave)]


def _ray_cluster() -> AbstractContextManager[Compute]:
    from orchestrator.compute.cluster import connect

    return connect()


def _room_for_calls(compute: Compute) -> int:
    """Ray queues the calls that find their room taken, so it is the cluster's size that counts, not what is free."""
    capacity = compute.capacity()
    return max(capacity.ranks, capacity.promised if capacity.gpus else compute.cpus(), 1)


def build_alone(config: Config, step: Step, compute: Compute, progress: Progress) -> Result:
    """Builds a step and those that it needs, outside any run, unless they are in the store."""
    needs = {need.name: build_alone(config, need, compute, progress) for need in step.needs}
    planned = plan_alone(config, step, [need.manifest["fingerprint"] for need in needs.values()])
    return planned.result or build_step(config, planned, needs, compute, progress)[0]


class _Background(Progress):
    """Leaves the progress bar to the step that is being built, and stops the work when that one is over."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self.over = progress, threading.Event()

    def update(self, done: int, detail: str = "") -> None:
        if self.over.is_set():
            raise StoppedError("stopped")

    def note(self, message: str) -> None:
        self._progress.note(message)


def _work_ahead(
    config: Config, waiting: list[tuple[Planned, dict[str, Result]]], compute: Compute, progress: _Background
) -> None:
    def give_up(holder: str) -> None:
        raise StoppedError(f"{holder} is building it too")

    with ExitStack() as held:
        fence_in = cache(lambda leases: held.enter_context(lease.hold(Folder(leases), give_up)))
        while waiting and not progress.over.wait(_SECONDS_BETWEEN_HEAD_STARTS[is_local(config.store)]):
            for planned, needs in list(waiting):
                try:
                    if not progress.over.is_set() and (spare := compute.spare()):
                        output = Folder(planned.url, fence_in(_leases(config, planned).url))
                        job = Job(config, planned.step, output, needs, planned.inputs, spare, progress)
                        resolve_name(str(planned.step.head_start))(job)
                except Exception as error:  # It must not end the training. If it lasts, building the step reports it.
                    waiting.remove((planned, needs))
                    if not progress.over.is_set():
                        progress.note(f"{planned.step.stage}: {planned.step.name} is put off: {error}")


class Run:
    """One invocation of a config."""

    def __init__(
        self, config: Config, until: str | None = None, restart: bool = False, repair: bool = False, extend: bool = True
    ) -> None:
        """With `repair`, every file of the finished steps is checked first, and not only when a step reads it."""
        self.config, self.restart, self._repair = config, restart, repair
        self._make_plan = partial(make_plan, config, until, restart, extend)
        self.plan: Plan = self._make_plan()
        self.config = self.plan.config
        self._seconds: dict[str, float] = defaultdict(float)
        self._built: set[str] = set()

    def execute(
        self,
        progress: Progress,
        cluster: Callable[[], AbstractContextManager[Compute]] = _ray_cluster,
        logging_to: Callable[[Folder], AbstractContextManager[None]] = lambda run: nullcontext(),
    ) -> dict[str, Any]:
        """Returns what `run --json` prints. With nothing to build, it starts no cluster."""
        with blaming(self.config):
            self._check()
            if self._repair and (damage := find_damage(self.plan)):
                self._withdraw(damage, progress)
            for note in remarks_on(self.plan):
                progress.note(note)
            for stage, planned in self.plan.stages.items():
                if planned.result:
                    progress.stage_finished(stage, cached=True, seconds=0)
            if self.plan.missing or self.plan.earlier != self._final_lock():
                with self._run_folder() as folder:
                    if self.plan.missing:
                        with logging_to(folder):
                            self._build_missing(folder, progress, cluster)
                    self._final_lock().write(folder)
        return self._report()

    def pin(self) -> None:
        """Keeps later invocations to the inputs of this plan, until the run is finished or released."""
        self.plan.lock(unfinished=True).write(Folder(self.config.run_url))

    def release(self) -> None:
        """Lets the next invocation see mended inputs, unless training has begun."""
        self._final_lock().write(Folder(self.config.run_url))

    def _check(self) -> None:
        require_files(self.config)
        if not self.restart and (warning := self.plan.abandoned_work()):
            raise InputError(warning)
        for planned in self.plan.missing:
            planned.step.check()

    def _final_lock(self) -> Lock:
        return self.plan.lock(unfinished=self.plan.unfinished_training(self.plan.lock(True)) is not None)

    @contextmanager
    def _run_folder(self) -> Iterator[Folder]:
        def refuse(holder: str) -> None:
            raise InputError(f"{self.config.run_url} is already being run by {holder}; wait for it, or change `name`")

        with ExitStack() as stack:
            with first_contact(f"{self.config.store} cannot be written", "store"):
                fence = stack.enter_context(lease.hold(Folder(self.config.run_url) / "leases", refuse))
            if Lock.read(self.config.run_url) != self.plan.earlier:  # Another driver came and went meanwhile.
                self.plan = self._make_plan()
                self._check()
            yield Folder(self.config.run_url, fence)

    def _build_missing(
        self, folder: Folder, progress: Progress, cluster: Callable[[], AbstractContextManager[Compute]]
    ) -> None:
        self.plan.lock(unfinished=True).write(folder)
        try:
            progress.begin("starting Ray")
            with cluster() as compute, interruptible():
                check_cluster(self.plan, compute, progress)
                self._build_waves(compute, progress)
        except InputError:
            self._final_lock().write(folder)  # The user will mend the input, and the next run must see that.
            raise

    def _build_waves(self, compute: Compute, progress: Progress) -> None:
        """A step that turns out to be damaged is built again, once."""
        rebuilt: set[str] = set()
        while missing := self.plan.missing:
            try:
                for wave in waves(missing):
                    self._build_wave(wave, compute, progress)
            except DamagedError as error:
                damage = find_damage(self.plan, error.url) if error.url else {}
                if not damage.keys() - rebuilt:
                    raise
                rebuilt |= damage.keys()
                self._withdraw(damage, progress)

    def _withdraw(self, damage: dict[str, DamagedError], progress: Progress) -> None:
        self.plan = withdraw(self.plan, damage, self._make_plan)
        for fault in damage.values():
            progress.note(f"{fault}. It is built again")

    def _build_wave(self, wave: list[Planned], compute: Compute, progress: Progress) -> None:
        first, started = wave[0].step, time.monotonic()
        width = min(len(wave), _room_for_calls(compute)) if first.concurrent else 1

        def build(planned: Planned, own_progress: Progress) -> None:
            planned.result, is_ours = build_step(
                self.config, planned, self._needs(planned), compute, own_progress, width
            )
            if is_ours:
                self._built.add(planned.step.stage)

        if first.concurrent:
            tasks = [(planned.step.name, partial(build, planned)) for planned in wave]
            run_concurrently(f"{first.stage}: {len(wave)} to run", tasks, width, progress)
        else:
            with self._head_starts(wave[0], compute, progress):
                build(wave[0], progress)
        self._seconds[first.stage] += time.monotonic() - started
        if first.name == first.stage:
            progress.stage_finished(first.stage, first.stage not in self._built, self._seconds[first.stage])
        for note in remarks_on_epochs(self.plan) if first.name == "tokens" else ():
            progress.note(note)

    def _needs(self, planned: Planned) -> dict[str, Result]:
        return {need.name: found for need in planned.step.needs if (found := self.plan.steps[need.name].result)}

    @contextmanager
    def _head_starts(self, building: Planned, compute: Compute, progress: Progress) -> Iterator[None]:
        """Within this block a thread works ahead on the steps that wait only for `building`."""
        waiting = [
            (planned, {building.step.name: Result(building.url, {})} | self._needs(planned))
            for planned in self.plan.missing
            if planned.step.head_start
            and planned.step.needs[0].name == building.step.name
            and len(self._needs(planned)) == len(planned.step.needs) - 1
        ]
        background = _Background(progress)
        thread = threading.Thread(target=_work_ahead, args=(self.config, waiting, compute, background), name="ahead")
        thread.start()
        try:
            yield
        finally:
            background.over.set()
            with uninterruptible():  # A thread that outlived the cluster would make Ray start another.
                thread.join()

    def _report(self) -> dict[str, Any]:
        stages: dict[str, dict[str, Any]] = {}
        for stage, planned in self.plan.stages.items():
            cached = stage not in self._built
            stages[stage] = {"url": planned.url, "cached": cached, "seconds": round(self._seconds[stage], 2)}
            if stage == "train" and planned.result:
                stages[stage]["resumed_from"] = None if cached else planned.result.summary["resumed_from"]
        return {"run": self.config.run_url, "stages": stages}
