"""What ERNIE and KagNet share: a BERT that is saved and loaded together with its graph."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import BertPreTrainedModel

from orchestrator.errors import InputError
from orchestrator.knowledge.bundle import FILE, Knowledge


class Knowing(BertPreTrainedModel):
    @classmethod
    def from_pretrained(cls, folder: Any, *arguments: Any, **options: Any) -> Any:
        if not (path := Path(folder, FILE)).is_file():
            raise InputError(f"{folder} is no local folder with a {FILE}, and the model cannot do without its graph")
        loaded = super().from_pretrained(folder, *arguments, **options)
        (loaded[0] if isinstance(loaded, tuple) else loaded).know(Knowledge.from_bytes(path.read_bytes()))
        return loaded

    def save_pretrained(self, folder: Any, *arguments: Any, **options: Any) -> None:
        super().save_pretrained(folder, *arguments, **options)
        Path(folder, FILE).write_bytes(self.knowledge.to_bytes())

    def know(self, knowledge: Knowledge) -> None:
        for module in self.modules():
            if isinstance(module, Knowing):
                module.knowledge = knowledge

    def vectors(self, table: np.ndarray, numbers: Tensor) -> Tensor:
        """Rows of a table of the graph, which stays in host memory. They count from 1, and 0 gives zeros."""
        indices = numbers.cpu().numpy()
        return torch.from_numpy(table[indices - 1] * (indices > 0)[..., None]).to(numbers.device, self.dtype)
