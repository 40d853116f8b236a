"""Failures that are reported as a message, without a traceback. Each class has its exit status."""

import difflib
import importlib.util
from collections.abc import Iterable, Sequence


class OrchestratorError(Exception):
    """A failure whose message says all that the user needs."""

    exit_status = 1


class InputError(OrchestratorError):
    """The config or the input is wrong, so trying again will not help.

    `key` is the dotted config key to change. The pipeline adds the file and line where that key was set.
    """

    exit_status = 2

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key


class RateTooHighError(InputError):
    """A fine-tuning has diverged. Where several learning rates are tried, that only rules this one out."""


class StoppedError(OrchestratorError):
    """The run was asked to stop, or lost its machines. The same command resumes it."""

    exit_status = 75


class BadNodesError(StoppedError):
    """These nodes cannot do the work. The run resumes on others."""

    def __init__(self, message: str, nodes: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.nodes = nodes


class DamagedError(OrchestratorError):
    """A file in the store is missing or no longer what was written. `url` is that file, where it is known."""

    def __init__(self, message: str, url: str | None = None) -> None:
        super().__init__(message)
        self.url = url


class LeaseLostError(OrchestratorError):
    """Another driver has taken over this work."""


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    """The end of a message about a wrong name: the nearest valid one, or else all of them."""
    names = list(choices)
    nearest = difflib.get_close_matches(str(word).lower(), names, n=1, cutoff=0.55)
    return f"did you mean '{nearest[0]}'?" if nearest else f"the choices are {', '.join(names)}"


def some_of(nodes: Sequence[str]) -> str:
    return ", ".join(nodes[:3]) + (f" and {len(nodes) - 3} more nodes" if len(nodes) > 3 else "")


def mistakes_in(what: str, problems: Sequence[str]) -> InputError:
    """One error that lists all that is wrong with a file."""
    heading = [f"the {what} has {len(problems)} mistakes:"] if len(problems) > 1 else []
    return InputError("\n  ".join([*heading, *problems]))


def require_extra(extra: str, module: str, key: str) -> None:
    """For the check of a step, so that a missing package is found before any work is done."""
    if importlib.util.find_spec(module) is None:
        raise InputError(f"needs the extra `{extra}`. In a checkout: pip install '.[{extra}]'", key)
