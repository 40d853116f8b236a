"""KagNet (Lin et al. 2019): scores `question [SEP] answer` by the paths that join their concepts in a graph."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import BertConfig, BertModel, initialization
from transformers.modeling_outputs import MultipleChoiceModelOutput

from orchestrator.models.own.knowing import Knowing

_GRAPH_SIZES, _PATH_SIZE, _PAIR_SIZE = (100, 50), 128, 128


class KagnetConfig(BertConfig):
    model_type = "kagnet"

    entity_size: int = 100


class Reasoning(NamedTuple):
    scores: Tensor
    attention: Tensor
    """`[row, pair, path]`: the attention to the pair, times that to the path within it."""


class _GraphLayer(nn.Module):
    def __init__(self, size_in: int, size_out: int) -> None:
        super().__init__()
        self.own, self.neighbours = nn.Linear(size_in, size_out), nn.Linear(size_in, size_out, bias=False)

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        sums = torch.zeros_like(nodes).index_add(0, edges[0], nodes[edges[1]])
        degrees = edges[0].bincount(minlength=len(nodes)).clamp(min=1)
        return (self.own(nodes) + self.neighbours(sums / degrees[:, None].to(sums.dtype))).relu()


class _Reasoner(nn.Module):
    def __init__(self, config: KagnetConfig) -> None:
        super().__init__()
        sizes, width = (config.entity_size, *_GRAPH_SIZES), config.hidden_size
        self.graph = nn.ModuleList(_GraphLayer(*pair) for pair in pairwise(sizes))
        self.path = nn.LSTM(2 * sizes[-1] + config.entity_size, _PATH_SIZE, batch_first=True, bidirectional=True)
        self.pair = nn.Sequential(nn.Linear(width + 2 * sizes[-1], _PAIR_SIZE), nn.Tanh())
        self.path_query = nn.Linear(_PAIR_SIZE, 2 * _PATH_SIZE, bias=False)
        self.pair_query = nn.Linear(width, _PAIR_SIZE, bias=False)
        self.output = nn.Sequential(
            nn.Dropout(config.hidden_dropout_prob),
            nn.Linear(2 * _PATH_SIZE + _PAIR_SIZE + width, _PAIR_SIZE),
            nn.ReLU(),
            nn.Linear(_PAIR_SIZE, 1),
        )

    def forward(self, statements: Tensor, pairs: Tensor, paths: Tensor, model: KagnetForMultipleChoice) -> Reasoning:
        knowledge, has_path = model.knowledge, paths[..., 0] > 0
        read = has_path.clone()
        read[0, 0, 0] = True  # So that the LSTM runs in every pass, as it must on every rank.
        rows, walks = read.nonzero()[:, 0], paths[read]

        # A concept is a node of its own in each statement's graph.
        stride, every_row = len(knowledge.entities) + 1, torch.arange(len(pairs), device=pairs.device)
        keys = (pairs + stride * every_row[:, None, None]), (walks[:, ::2] + stride * rows[:, None])
        nodes, numbers = torch.cat([part.flatten() for part in keys]).unique(return_inverse=True)
        in_pairs, in_walks = numbers[: pairs.numel()].view_as(pairs), numbers[pairs.numel() :].view_as(keys[1])
        is_hop = walks[:, 1::2] > 0
        edges = torch.stack([in_walks[:, :-1][is_hop], in_walks[:, 1:][is_hop]])
        edges = torch.cat([edges, edges.flip(0)], 1)
        edges = (edges[0] * len(nodes) + edges[1]).unique()
        concepts = model.vectors(knowledge.entities, nodes % stride)
        for layer in self.graph:
            concepts = layer(concepts, torch.stack([edges // len(nodes), edges % len(nodes)]))

        relations = model.vectors(np.concatenate([knowledge.relations, -knowledge.relations]), walks[:, 1::2])
        hops = torch.cat([concepts[in_walks[:, :-1]], relations, concepts[in_walks[:, 1:]]], -1)
        packed = nn.utils.rnn.pack_padded_sequence(hops, is_hop.sum(1).clamp(min=1).cpu(), True, enforce_sorted=False)
        walked = self.path(packed)[1][0].transpose(0, 1).flatten(1)
        path_states = walked.new_zeros(*read.shape, walked.shape[1]).index_put((read,), walked)

        beside = statements[:, None].expand(-1, pairs.shape[1], -1)
        pair_states = self.pair(torch.cat([beside, concepts[in_pairs].flatten(2)], -1))
        to_paths = _attention(self.path_query(pair_states), path_states, has_path)
        joined = torch.cat([(to_paths[..., None] * path_states).sum(2), pair_states], -1)
        to_pairs = _attention(self.pair_query(statements), pair_states, pairs[..., 0] > 0)
        scores = self.output(torch.cat([(to_pairs[..., None] * joined).sum(1), statements], -1))
        return Reasoning(scores[:, 0], to_pairs[..., None] * to_paths)


def _attention(query: Tensor, keys: Tensor, present: Tensor) -> Tensor:
    """All zeros where there is nothing to attend to."""
    scores = (keys * query.unsqueeze(-2)).sum(-1)
    return scores.masked_fill(~present, torch.finfo(scores.dtype).min).softmax(-1) * present


class KagnetForMultipleChoice(Knowing):
    config_class = KagnetConfig
    config: KagnetConfig

    def __init__(self, config: KagnetConfig) -> None:
        super().__init__(config)
        self.bert, self.reasoner = BertModel(config, add_pooling_layer=False), _Reasoner(config)
        self.post_init()

    def forward(
        self, input_ids: Tensor, pairs: Tensor | None = None, paths: Tensor | None = None, **unused: Any
    ) -> MultipleChoiceModelOutput:
        """`input_ids` is `[questions, options, tokens]`. Without `pairs` and `paths`, it looks them up."""
        ids = input_ids.flatten(0, 1)
        found = self._look_up(ids) if pairs is None or paths is None else (pairs.flatten(0, 1), paths.flatten(0, 1))
        return MultipleChoiceModelOutput(logits=self._reason(ids, *found).scores.view(input_ids.shape[:2]))

    @torch.no_grad()
    def explain(self, tokenizer: Any, question: str, options: list[str], paths: int = 3) -> list[dict[str, Any]]:
        """For each option, its `probability` and the `paths` that had most attention, each with that share."""
        encoded = tokenizer([question] * len(options), options, padding=True, split_special_tokens=True)
        ids = torch.tensor(encoded["input_ids"], device=self.device)
        pairs, walks = self._look_up(ids)
        scores, attention = self._reason(ids, pairs, walks)
        explained = []
        for option, chance, shares, own in zip(
            options, scores.softmax(0), attention.flatten(1), walks.flatten(1, 2), strict=True
        ):
            best = [place for place in shares.argsort(descending=True)[:paths] if shares[place] > 0]
            shown = {self._spell(own[place].tolist()): shares[place].item() for place in best}
            explained.append({"option": option, "probability": chance.item(), "paths": shown})
        return explained

    def _look_up(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        knowledge = self.knowledge
        pairs, paths = knowledge.paths.of_statements(ids.cpu().numpy(), knowledge.mentions, knowledge.separator)
        return torch.from_numpy(pairs).to(ids.device), torch.from_numpy(paths).to(ids.device)

    def _reason(self, ids: Tensor, pairs: Tensor, paths: Tensor) -> Reasoning:
        present, is_end = ids != self.config.pad_token_id, (ids == self.knowledge.separator).long()
        present[:, 0] = True
        types = (is_end.cumsum(1) - is_end).clamp(max=self.config.type_vocab_size - 1).clamp(max=1) * present
        statements = self.bert(input_ids=ids, attention_mask=present, token_type_ids=types).last_hidden_state[:, 0]
        return self.reasoner(statements, pairs.long(), paths.long(), self)

    def _spell(self, path: list[int]) -> str:
        entities, relations = self.knowledge.names["entities"], self.knowledge.names["relations"]
        words = [entities[path[0] - 1]]
        for relation, concept in zip(path[1::2], path[2::2], strict=True):
            if relation:
                is_backwards, number = divmod(relation - 1, len(relations))
                words += [
                    f"<-{relations[number]}-" if is_backwards else f"-{relations[number]}->",
                    entities[concept - 1],
                ]
        return " ".join(words)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if module not in set(self.reasoner.modules()):
            super()._init_weights(module)
            return
        # BERT's small weights would leave next to nothing of a unit vector after these few layers.
        for weight in module.parameters(recurse=False):
            initialization.normal_(weight, std=weight.shape[-1] ** -0.5 if weight.dim() > 1 else 0)
