"""Feature-based use, after ELMo (Peters et al. 2018): a learned mix of a frozen model's layers under a BiLSTM."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

_UNITS = 128


class FeatureHead(nn.Module):
    def __init__(self, layers: int, width: int, outputs: int, per_token: bool) -> None:
        super().__init__()
        self.per_token = per_token
        self.mix, self.scale = nn.Parameter(torch.zeros(layers)), nn.Parameter(torch.ones(1))
        self.reader = nn.LSTM(width, _UNITS, batch_first=True, bidirectional=True)
        self.dropout, self.output = nn.Dropout(0.1), nn.Linear(2 * _UNITS, outputs)

    def forward(self, layers: Sequence[Tensor], mask: Tensor) -> Tensor:
        # Normalised first: in a pre-norm model the layers' sizes differ a hundredfold.
        normal = (nn.functional.layer_norm(layer.float(), layer.shape[-1:]) for layer in layers)
        mixed = self.scale * sum(share * layer for share, layer in zip(self.mix.softmax(0), normal, strict=True))
        packed = rnn.pack_padded_sequence(self.dropout(mixed), mask.sum(1).cpu(), True, enforce_sorted=False)
        with torch.autocast(mask.device.type, enabled=False):
            states = rnn.pad_packed_sequence(self.reader(packed)[0], batch_first=True, padding_value=-1)[0]
        return self.output(self.dropout(states if self.per_token else states.amax(1)))
