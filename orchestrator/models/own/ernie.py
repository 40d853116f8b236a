"""ERNIE (Zhang et al. 2019): a BERT whose upper layers fuse each mention with its entity's vector.

It is not transformers' `ErnieModel`, which is Baidu's. It finds the mentions in its input itself.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers import BertConfig
from transformers.masking_utils import create_bidirectional_mask
from transformers.modeling_outputs import BaseModelOutputWithPooling, MaskedLMOutput, SequenceClassifierOutput
from transformers.models.bert.modeling_bert import BertEmbeddings, BertEncoder, BertPooler, BertPreTrainingHeads

from orchestrator.models.own.knowing import Knowing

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


class _Base(Knowing):
    config_class = EntityBertConfig
    config: EntityBertConfig


class EntityBertModel(_Base):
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


class EntityBertForPreTraining(_Base):
    _tied_weights_keys = {
        "cls.predictions.decoder.weight": "bert.embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    }

    def __init__(self, config: EntityBertConfig) -> None:
        super().__init__(config)
        self.bert, self.cls = EntityBertModel(config), BertPreTrainingHeads(config)
        self.post_init()

    def forward(self, input_ids: Tensor, **inputs: Any) -> MaskedLMOutput:
        return MaskedLMOutput(logits=self.cls.predictions(self.bert(input_ids, **inputs).last_hidden_state))


class EntityBertForSequenceClassification(_Base):
    def __init__(self, config: EntityBertConfig) -> None:
        super().__init__(config)
        self.bert, self.dropout = EntityBertModel(config), nn.Dropout(config.hidden_dropout_prob)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def forward(self, input_ids: Tensor, **inputs: Any) -> SequenceClassifierOutput:
        return SequenceClassifierOutput(
            logits=self.classifier(self.dropout(self.bert(input_ids, **inputs).pooler_output))
        )
