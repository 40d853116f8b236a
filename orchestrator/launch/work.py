"""What can be submitted: a config or a study. On the cluster, the same is made again from the order."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.launch.order import Order
from orchestrator.studies.study import Study

if TYPE_CHECKING:  # A mistake in the config should not wait for these to load.
    from orchestrator.pipeline.running import Run
    from orchestrator.steps.step import Step
    from orchestrator.studies.sweeping import Sweep

Resolve = Callable[[Config], dict[str, Any]]


@dataclass(frozen=True)
class OneRun:
    config: Config
    until: str | None
    restart: bool

    @property
    def address(self) -> str:
        return self.config.run_url

    @property
    def configs(self) -> list[Config]:
        return [self.config]

    def order(self, launcher: str, resolve: Resolve) -> Order:
        return Order("run", resolve(self.config), self.address, launcher, until=self.until, restart=self.restart)

    def invocation(self) -> Run:
        from orchestrator.pipeline.running import Run

        return Run(self.config, self.until, self.restart)

    def checked_steps(self) -> list[Step] | None:
        """The steps that are left to build, or None when a cluster would have nothing to do."""
        plan = self.invocation().plan
        if not self.restart and (warning := plan.abandoned_work()):
            raise InputError(warning)
        for planned in plan.missing:
            planned.step.check()
        return [planned.step for planned in plan.missing] or None


@dataclass(frozen=True)
class OneStudy:
    study: Study
    until: str | None
    """Set for a job that builds only the data."""
    restart: bool

    @property
    def address(self) -> str:
        return self.study.address

    @property
    def configs(self) -> list[Config]:
        return self.study.configs

    def order(self, launcher: str, resolve: Resolve) -> Order:
        return Order("sweep", self.study.to_dict(resolve), self.address, launcher, restart=self.restart)

    def invocation(self) -> Sweep:
        from orchestrator.studies.sweeping import Sweep

        return Sweep(self.study, self.restart, data_only=self.until is not None)

    def checked_steps(self) -> list[Step] | None:
        sweep = self.invocation()
        sweep.arms.check()
        return sweep.missing or (None if all(arm.is_finished for arm in sweep.arms) else [])


Work = OneRun | OneStudy


def load_work(name: str, overrides: Iterable[str] | None, until: str | None, restart: bool) -> Work:
    from orchestrator.config.loading import load
    from orchestrator.config.study import is_study

    if not is_study(name):
        return OneRun(load(name, overrides), until, restart)
    if until:
        raise InputError("--until is for a config: a study runs to its end")
    from orchestrator.studies.loading import load_study

    return OneStudy(load_study(name, overrides), None, restart)


def work_of(order: Order) -> Work:
    try:
        if order.task == "sweep":
            return OneStudy(Study.from_dict(order.config), order.until, order.restart)
        return OneRun(Config.model_validate(order.config), order.until, order.restart)
    except ValidationError as failure:
        wrong = "; ".join(f"{'.'.join(map(str, error['loc']))}: {error['msg']}" for error in failure.errors())
        raise InputError(f"the cluster refuses what `submit` accepted, so its release may differ: {wrong}") from None
