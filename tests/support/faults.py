"""Faults to put around what a rank runs. Each is picklable, since it travels to the ranks."""

import os
import signal
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

from tests.support.jobs import InProcess


@dataclass
class AtStep:
    """Calls `action(loop, step)` on one rank, or on all, just before each of `steps` is learnt.

    By then the last save is in the store and the steps since are in the metrics, however slow the disk is.
    """

    steps: tuple[int, ...]
    action: Any
    rank: int | None
    function: Any

    def __call__(self):
        from orchestrator.training.loop import TrainingLoop

        learn = TrainingLoop._train_step

        def disturbed(loop, step, *arguments):
            if step in self.steps:
                loop.saver.wait()
                loop.metrics_logger.flush()
                loop.group.sum([0])  # The first rank commits after the others have finished their part.
                if self.rank in (None, loop.group.rank):
                    self.action(loop, step)
            return learn(loop, step, *arguments)

        TrainingLoop._train_step = disturbed
        self.function()


def at_step(steps, action, rank=None, ranks=4):
    """A `Compute` whose ranks meet `action`."""
    return InProcess(ranks, wrap=partial(AtStep, (steps,) if isinstance(steps, int) else tuple(steps), action, rank))


def kill(loop, step):
    os.kill(os.getpid(), signal.SIGKILL)


def once(action, marker, loop, step):
    if not os.path.exists(f"{marker}-{step}"):
        open(f"{marker}-{step}", "w").close()
        action(loop, step)


def hang(loop, step):
    time.sleep(600)


def spoil_loss(loop, step):
    _for_one_pass(loop, lambda loss: loss + float("inf"))


def spoil_gradient(loop, step):
    def spoil(loss):
        loss = loss * 1
        loss.register_hook(lambda gradient: gradient * float("nan"))
        return loss

    _for_one_pass(loop, spoil)


def _for_one_pass(loop, change):
    def hook(module, inputs, sums):
        handle.remove()
        return {term: change(value) for term, value in sums.items()}

    handle = loop.engine.learner.register_forward_hook(hook)


@dataclass
class SecondRankIsBlind:
    """As on a node where the store is not mounted."""

    function: Any

    def __call__(self):
        if os.environ["RANK"] == "1":
            self.function.output.url = "/not/mounted"
        self.function()
