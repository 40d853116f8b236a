"""Spares the optimiser the embeddings of tokens that a task never shows: half of multilingual BERT's weights."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


@contextmanager
def learning_only(model: Any, tokens: Collection[int]) -> Iterator[None]:
    """Within the block the table is frozen, and a small one learns what to add to the rows of `tokens`.

    The other rows would get no gradient, so Adam would not move them. Only weight decay differs: it draws these rows
    towards where they began, and not every row towards zero.
    """
    table = model.get_input_embeddings()
    # T5 reads its table through other modules that share the weight.
    is_shared = sum(weight is table.weight for _, weight in model.named_parameters(remove_duplicate=False)) > 1
    if type(table) is not nn.Embedding or not table.weight.requires_grad or is_shared:
        yield
        return
    rows = torch.tensor(sorted(set(tokens) - {table.padding_idx}), dtype=torch.long, device=table.weight.device)
    slots = rows.new_zeros(table.num_embeddings).index_put_((rows,), torch.arange(1, len(rows) + 1, device=rows.device))
    zeros = table.weight.new_zeros(len(rows) + 1, table.embedding_dim)
    table.changes = changes = nn.Embedding.from_pretrained(zeros, freeze=False, padding_idx=0)
    table.weight.requires_grad_(False)
    try:
        with table.register_forward_hook(lambda _, given, found: found + changes(slots[given[0]])):
            yield
    finally:
        table.weight[rows] += changes.weight[1:].detach()
        table.weight.requires_grad_(True)
        del table.changes
