"""Where each key of a config was set, so that a message can send the user there."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Origins:
    file: str = ""
    """What to name for a key that was set nowhere."""
    places: dict[str, str] = field(default_factory=dict, compare=False)
    """`file:line` by dotted key. List entries are numbered from 0."""

    def blame(self, key: str, message: str) -> str:
        holder = key
        while holder and holder not in self.places:
            holder = holder.rpartition(".")[0]
        return ": ".join(part for part in (self.places.get(holder, self.file), key, message) if part)
