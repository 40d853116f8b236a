"""What the objectives with a graph share."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from orchestrator.knowledge.bundle import FILE, Knowledge
from orchestrator.knowledge.steps import settings_of
from orchestrator.objectives.base import Objective


class KnowingObjective(Objective):
    @cached_property
    def knowledge(self) -> Knowledge:
        return Knowledge.from_bytes(self.model_files()[FILE])

    @cached_property
    def model_config(self) -> Any:
        config = super().model_config
        config.entity_size = settings_of(self.config).dimensions
        return config

    def model_files(self) -> dict[str, bytes]:
        result = self.needs["knowledge"]
        assert result
        return {FILE: result.files[FILE].read()}

    def knowing(self, model: Any) -> Any:
        """A skeleton needs no graph, and for `plan` there may be none yet."""
        if model.device.type != "meta":
            model.know(self.knowledge)
        return model
