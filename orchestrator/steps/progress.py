"""How a run tells whoever watches it what is going on."""

from __future__ import annotations


class Progress:
    """Ignores everything. The terminal overrides these methods."""

    def begin(self, title: str, total: int | None = None, unit: str = "", done: int = 0) -> None:
        """A new piece of work starts, and the one before it is over. `done` of it was finished earlier."""

    def update(self, done: int, detail: str = "") -> None:
        """`done` units of the current piece are finished. It raises when the work is no longer wanted."""

    def note(self, message: str) -> None:
        """Something that the user should read."""

    def stage_finished(self, stage: str, cached: bool, seconds: float) -> None:
        """All steps of a stage are in the store."""
