"""Where each key of a config was set, so that a message can send the user there."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass
class Origins:
    file: str = ""
    """What to name for a key that was set nowhere."""
    places: dict[str, str] = field(default_factory=dict, compare=False)
    """`file:line` by dotted key. List entries are numbered from 0."""
    layers: dict[str, int] = field(default_factory=dict, compare=False)
    """By dotted key, which layer set it last: each file is one, after those that it extends, and the overrides are."""
    layer: int = 0
    """The layer that is being laid."""

    def is_overruled(self, key: str, by: Iterable[str]) -> bool:
        """Whether `key` is only inherited by the layer that set one of the others."""
        return any(self.layers.get(other, 0) > self.layers.get(key, 0) for other in by)

    def blame(self, key: str, message: str) -> str:
        holder = key
        while holder and holder not in self.places:
            holder = holder.rpartition(".")[0]
        return ": ".join(part for part in (self.places.get(holder, self.file), key, message) if part)
