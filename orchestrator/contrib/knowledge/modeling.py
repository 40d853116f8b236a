"""The BERTs that carry a graph: ERNIE and KagNet."""

from __future__ import annotations

from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import BertConfig, BertModel, BertPreTrainedModel, initialization
from transformers.masking_utils import create_bidirectional_mask
from transformers.modeling_outputs import (
    BaseModelOutputWithPooling,
    MaskedLMOutput,
    MultipleChoiceModelOutput,
    SequenceClassifierOutput,
)
from transformers.models.bert.modeling_bert import BertEmbeddings, BertEncoder, BertPooler, BertPreTrainingHeads

from orchestrator.contrib.knowledge.graph import FILE, KnowledgeGraph
from orchestrator.plugins import InputError, register_model


class BertWithGraph(BertPreTrainedModel):
    """A BERT that is saved and loaded together with its graph."""

    @classmethod
    def from_pretrained(cls, folder: Any, *arguments: Any, **options: Any) -> Any:
        if not (path := Path(folder, FILE)).is_file():
            raise InputError(f"{folder} is no local folder with a {FILE}, and the model cannot do without its graph")
        loaded = super().from_pretrained(folder, *arguments, **options)
        (loaded[0] if isinstance(loaded, tuple) else loaded).set_graph(KnowledgeGraph.from_bytes(path.read_bytes()))
        return loaded

    def save_pretrained(self, folder: Any, *arguments: Any, **options: Any) -> None:
        super().save_pretrained(folder, *arguments, **options)
        Path(folder, FILE).write_bytes(self.knowledge.to_bytes())

    def set_graph(self, knowledge: KnowledgeGraph) -> None:
        for module in self.modules():
            if isinstance(module, BertWithGraph):
                module.knowledge = knowledge

    def vectors(self, table: np.ndarray, numbers: Tensor) -> Tensor:
        """Rows of a table of the graph, which stays in host memory. They count from 1, and 0 gives zeros."""
        indices = numbers.cpu().numpy()
        return torch.from_numpy(table[indices - 1] * (indices > 0)[..., None]).to(numbers.device, self.dtype)


_ENTITY_HEADS = 4


class EntityBertConfig(BertConfig):
    model_type = "entity_bert"

    entity_size: int = 100


class _Aggregator(nn.Module):
    """The entities' half of a layer. The tokens' half is BERT's own, so that it starts from BERT's weights."""

    def __init__(self, config: EntityBertConfig, is_last: bool) -> None:
        super().__init__()
        size, self.dropout = config.entity_size, nn.Dropout(config.hidden_dropout_prob)
        self.attention, self.attended = nn.Linear(size, 3 * size), nn.Linear(size, size)
        self.attention_norm, self.up = nn.LayerNorm(size), nn.Linear(size, config.intermediate_size, bias=False)
        # Nothing reads the entities that the last layer would give.
        self.down = None if is_last else nn.Linear(config.intermediate_size, size)
        self.norm = None if is_last else nn.LayerNorm(size)

    def forward(self, layer: Any, tokens: Tensor, mask: Any, entities: Tensor, linked: Tensor) -> tuple[Tensor, Tensor]:
        tokens = layer.attention(tokens, mask)[0]
        queries, keys, values = self.attention(entities).unflatten(-1, (3, _ENTITY_HEADS, -1)).permute(2, 0, 3, 1, 4)
        visible = linked[:, None, None, :] | torch.eye(linked.shape[1], dtype=torch.bool, device=linked.device)
        heard = nn.functional.scaled_dot_product_attention(queries, keys, values, visible).transpose(1, 2).flatten(2)
        entities = self.attention_norm(entities + self.dropout(self.attended(heard))) * linked[..., None]
        fused = nn.functional.gelu(layer.intermediate.dense(tokens) + self.up(entities))
        if self.down and self.norm:
            entities = self.norm(entities + self.dropout(self.down(fused)))
        return layer.output(fused, tokens), entities


class _EntityBert(BertWithGraph):
    config_class = EntityBertConfig
    config: EntityBertConfig
    added_modules = (".aggregators.",)


@register_model("AutoModel")
class EntityBertModel(_EntityBert):
    """ERNIE (Zhang et al. 2019): its upper layers fuse each mention with its entity's vector.

    It is not transformers' `ErnieModel`, which is Baidu's. It finds the mentions in its input itself.
    """

    def __init__(self, config: EntityBertConfig) -> None:
        super().__init__(config)
        self.embeddings, self.encoder, self.pooler = BertEmbeddings(config), BertEncoder(config), BertPooler(config)
        count = -(-config.num_hidden_layers // 2)
        self.aggregators = nn.ModuleList(_Aggregator(config, number == count - 1) for number in range(count))
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        entity_ids: Tensor | None = None,
        output_hidden_states: bool = False,
        **unused: Any,
    ) -> BaseModelOutputWithPooling:
        """`entity_ids` has one more than an entity's number at the first token of its mention, and 0 elsewhere."""
        if entity_ids is None:
            entity_ids = torch.from_numpy(self.knowledge.mentions.longest(input_ids.cpu().numpy())).to(input_ids.device)
        states = [self.embeddings(input_ids=input_ids, token_type_ids=token_type_ids)]
        mask = create_bidirectional_mask(config=self.config, inputs_embeds=states[0], attention_mask=attention_mask)
        entities, plain = (
            self.vectors(self.knowledge.entities, entity_ids),
            len(self.encoder.layer) - len(self.aggregators),
        )
        for depth, layer in enumerate(self.encoder.layer):
            if depth < plain:
                tokens = layer(states[-1], mask)
            else:
                tokens, entities = self.aggregators[depth - plain](layer, states[-1], mask, entities, entity_ids > 0)
            states.append(tokens)
        return BaseModelOutputWithPooling(tokens, self.pooler(tokens), tuple(states) if output_hidden_states else None)

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings.word_embeddings

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.embeddings.word_embeddings = value


@register_model("AutoModelForPreTraining")
class EntityBertForPreTraining(_EntityBert):
    _tied_weights_keys = {
        "cls.predictions.decoder.weight": "bert.embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    }

    def __init__(self, config: EntityBertConfig) -> None:
        super().__init__(config)
        self.bert, self.cls = EntityBertModel(config), BertPreTrainingHeads(config)
        self.post_init()

    def get_output_embeddings(self) -> nn.Linear:
        return self.cls.predictions.decoder

    def forward(self, input_ids: Tensor, **inputs: Any) -> MaskedLMOutput:
        return MaskedLMOutput(logits=self.cls.predictions(self.bert(input_ids, **inputs).last_hidden_state))


@register_model("AutoModelForSequenceClassification")
class EntityBertForSequenceClassification(_EntityBert):
    def __init__(self, config: EntityBertConfig) -> None:
        super().__init__(config)
        self.bert, self.dropout = EntityBertModel(config), nn.Dropout(config.hidden_dropout_prob)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def forward(self, input_ids: Tensor, **inputs: Any) -> SequenceClassifierOutput:
        return SequenceClassifierOutput(
            logits=self.classifier(self.dropout(self.bert(input_ids, **inputs).pooler_output))
        )


_GRAPH_SIZES, _PATH_SIZE, _PAIR_SIZE = (100, 50), 128, 128


class KagnetConfig(BertConfig):
    model_type = "kagnet"

    entity_size: int = 100


class ReasonerOutput(NamedTuple):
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

    def forward(
        self, statements: Tensor, pairs: Tensor, paths: Tensor, model: KagnetForMultipleChoice
    ) -> ReasonerOutput:
        knowledge, has_path = model.knowledge, paths[..., 0] > 0
        read = has_path.clone()
        read[0, 0, 0] = True  # So that the LSTM runs in every micro-batch, as it must on every rank.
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
        walked = self.path(packed)[1][0].transpose(0, 1).flatten(1).to(hops.dtype)  # cuDNN autocasts to fp16.
        path_states = walked.new_zeros(*read.shape, walked.shape[1]).index_put((read,), walked)

        beside = statements[:, None].expand(-1, pairs.shape[1], -1)
        pair_states = self.pair(torch.cat([beside, concepts[in_pairs].flatten(2)], -1))
        to_paths = _attention(self.path_query(pair_states), path_states, has_path)
        joined = torch.cat([(to_paths[..., None] * path_states).sum(2), pair_states], -1)
        to_pairs = _attention(self.pair_query(statements), pair_states, pairs[..., 0] > 0)
        scores = self.output(torch.cat([(to_pairs[..., None] * joined).sum(1), statements], -1))
        return ReasonerOutput(scores[:, 0], to_pairs[..., None] * to_paths)


def _attention(query: Tensor, keys: Tensor, present: Tensor) -> Tensor:
    """All zeros where there is nothing to attend to."""
    scores = (keys * query.unsqueeze(-2)).sum(-1)
    return scores.masked_fill(~present, torch.finfo(scores.dtype).min).softmax(-1) * present


@register_model("AutoModelForMultipleChoice")
class KagnetForMultipleChoice(BertWithGraph):
    """KagNet (Lin et al. 2019): scores `question [SEP] answer` by the paths that join their concepts."""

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

    def _reason(self, ids: Tensor, pairs: Tensor, paths: Tensor) -> ReasonerOutput:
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
