"""A step is a function of its settings and its inputs. A stage, as users see it, is one step or several."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from orchestrator.store.inputs import InputFile

STAGES = ("corpus", "tokenizer", "tokens", "train", "export", "evaluate", "report")


@dataclass(frozen=True, eq=False)
class Step:
    """Describes work without doing it. Making one must import nothing heavy, since `plan` and cached runs do so."""

    name: str
    """Unique within a run. A stage's last step has the stage's name."""
    stage: str
    kind: str
    """The store's folder for all results of this kind."""
    version: int
    """Goes up when the same settings and inputs give another result."""
    settings: Mapping[str, Any]
    """Every value that shapes the result, by dotted config key. See `Section.identity`."""
    build: str
    """`module:function`. It takes a `Job`, fills `job.output` and returns a JSON summary for the manifest."""
    needs: tuple[Step, ...] = ()
    find_inputs: Callable[[], list[InputFile]] = field(default=list)
    """Looks up the files from outside the store that the step reads. Their sizes and digests enter the fingerprint."""
    notes: list[str] = field(default_factory=list)
    """What `find_inputs` has to tell the user, once it has run."""
    argument: Any = None
    """Tells `build` which part of the config this step stands for. It is no part of the fingerprint."""
    config_key: str = ""
    """The part of the config whose paths `find_inputs` looks up. By default, all of it."""
    check: Callable[[], None] = lambda: None
    """Raises InputError for what is too slow to check with the config. It runs before Ray starts, unless cached."""
    ranks: int = 0
    """The fewest ranks that the step needs at once."""
    side_by_side: bool = False
    """It does its work in one `compute.call`, and may be built while others like it are."""
    adopted_from: str | None = None
    """The URL of a finished result to use in place of building one."""
