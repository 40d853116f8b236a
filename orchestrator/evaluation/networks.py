"""A model with a task's head. It is transformers' own class wherever there is one, so that the export loads there."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn

from orchestrator.config.evaluate import ONLY_FROZEN
from orchestrator.errors import InputError
from orchestrator.evaluation.features import FeatureHead
from orchestrator.evaluation.loading import load_model, style_of
from orchestrator.models.architectures import ARCHITECTURES

Head = Literal["SequenceClassification", "MultipleChoice", "TokenClassification", "QuestionAnswering"]

_PER_TOKEN = ("TokenClassification", "QuestionAnswering")
_POINTWISE_FROM = {one.model_type: one.pointwise_from for one in ARCHITECTURES.values() if not one.causal}
_UNLABELLED = ("MultipleChoice", "QuestionAnswering")
_OWN_HEAD = "task_head."
"""Starts the names of a head's weights where transformers has no class for it, and so passes over them."""


class Network(nn.Module):
    """Maps a batch to scores: `[rows, outputs]`, or `[rows, tokens, outputs]` for a head that scores each token."""

    def __init__(self, model: Any, head: Head, own_head: nn.Module | None = None) -> None:
        super().__init__()
        self.model, self.head, self.own_head = model, head, own_head
        self.frozen = isinstance(own_head, FeatureHead)
        self.model.requires_grad_(not self.frozen)
        self.uses_types = False
        self._options = {"use_cache": False} if style_of(model.config) == "causal" else {}

    def train(self, mode: bool = True) -> Network:
        super().train(mode)
        self.model.train(mode and not self.frozen)
        return self

    @property
    def input_names(self) -> list[str]:
        return ["input_ids", *["token_type_ids"] * self.uses_types, "attention_mask"]

    @property
    def reads_last_column(self) -> bool:
        """As XLNet's head does, so the padding must go first."""
        is_last = getattr(self.model.config, "summary_type", None) == "last"
        return is_last and self.head not in _PER_TOKEN and not self.own_head

    def inputs_of(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: batch[name] for name in self.input_names}

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        inputs, mask = self.inputs_of(batch), batch["attention_mask"]
        if self.frozen and self.own_head:
            return self.own_head(self.model(**inputs, **self._options, output_hidden_states=True).hidden_states, mask)
        if self.own_head:
            return self.own_head(self.model(**inputs, **self._options).last_hidden_state)
        if self.reads_last_column:
            order = mask.argsort(dim=1, stable=True)
            inputs = {name: values.gather(1, order) for name, values in inputs.items()}
        if self.head == "MultipleChoice":  # Each option is a row, since questions may differ in how many they have.
            inputs = {name: values[:, None] for name, values in inputs.items()}
        with nullcontext() if self.head in _PER_TOKEN else _ending_on_the_first_token(self.model):
            output = self.model(**inputs, **self._options)
        if self.head == "QuestionAnswering":
            return torch.stack([output.start_logits, output.end_logits], -1)
        return output.logits

    def save(self, folder: str) -> None:
        own = self.own_head.state_dict(prefix=_OWN_HEAD) if self.own_head else {}
        weights = self.model.state_dict() | {name: weight.clone() for name, weight in own.items()}
        self.model.save_pretrained(folder, state_dict=weights)


def _ending_on_the_first_token(model: Any) -> AbstractContextManager[Any]:
    """Where the head reads only [CLS], the end of the last layer is spared the other tokens."""
    if not (path := _POINTWISE_FROM.get(model.config.model_type)):
        return nullcontext()
    module = model.base_model.get_submodule(path.format(last=model.config.num_hidden_layers - 1))
    return module.register_forward_pre_hook(lambda _, inputs: tuple(states[:, :1] for states in inputs))


def new_network(folder: str, config: Any, head: Head, outputs: list[str], frozen: bool) -> Network:
    """For fine-tuning. A head that the model has already is kept only if it has these very outputs."""
    if not frozen and (reason := ONLY_FROZEN.get(config.model_type)):
        raise InputError(f"{reason}: set `frozen: true`")
    head = _available(head, config)
    keeps_head = _has_head(config, head) and (head in _UNLABELLED or outputs == outputs_of(config))
    if type(config) not in transformers.AutoModel._model_mapping and (frozen or not _exists(head, config)):
        raise InputError(f"a {config.model_type} serves only the task that it was made for, and not `frozen`")
    config.id2label, config.label2id = dict(enumerate(outputs)), {name: at for at, name in enumerate(outputs)}
    if frozen or not _exists(head, config):
        return _with_own_head(folder, config, head, frozen)
    if _has_head(config, head) or _takes_pretrained_weights(head, config):
        model = load_model(_auto_class(head), folder, config, new_head=True)
    else:
        model = _auto_class(head).from_config(config, dtype=torch.float32)
        model.base_model.load_state_dict(load_model(transformers.AutoModel, folder, config, True).state_dict())
    inner = set(model.base_model.modules())
    for module in model.modules() if not keeps_head and model.base_model is not model else ():
        if isinstance(module, nn.Linear) and module not in inner:
            nn.init.normal_(module.weight, std=0.02)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
    return Network(model, head)


def trained_network(folder: str, config: Any, head: Head) -> Network:
    head = _available(head, config)
    if weights := _own_head_in(folder):
        network = _with_own_head(folder, config, head, frozen="mix" in weights)
        assert network.own_head
        network.own_head.load_state_dict(weights)
        return network
    if not _exists(head, config) or (config.architectures and not _has_head(config, head)):
        found = ", ".join(config.architectures or [config.model_type])
        raise InputError(f"the model is a {found}, which has no head for {head}: give the task a `train` file")
    return Network(load_model(_auto_class(head), folder, config), head)


def outputs_of(config: Any) -> list[str]:
    return [str(config.id2label[index]) for index in sorted(config.id2label)]


def _own_head_in(folder: str) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for path in Path(folder).glob("*.safetensors"):
        with safe_open(path, "pt") as stored:
            names = [name for name in stored.keys() if name.startswith(_OWN_HEAD)]  # noqa: SIM118
            weights |= {name.removeprefix(_OWN_HEAD): stored.get_tensor(name) for name in names}
    return weights


def _with_own_head(folder: str, config: Any, head: Head, frozen: bool) -> Network:
    per_token, width = head in _PER_TOKEN, config.hidden_size
    if not frozen and not per_token:
        raise InputError(f"transformers has no {head} head for {config.model_type}: set `frozen: true`")
    has_decoder = config.is_encoder_decoder or any(name.endswith("EncoderModel") for name in config.architectures or ())
    auto_class = transformers.AutoModelForTextEncoding if has_decoder else transformers.AutoModel
    model = load_model(auto_class, folder, config, new_head=True)
    if frozen:
        return Network(model, head, FeatureHead(config.num_hidden_layers + 1, width, config.num_labels, per_token))
    return Network(model, head, nn.Sequential(nn.Dropout(0.1), nn.Linear(width, config.num_labels)))


def _available(head: Head, config: Any) -> Head:
    """Decoders have no head for choices, and score each option as a sequence with one output."""
    return "SequenceClassification" if head == "MultipleChoice" and not _exists(head, config) else head


def _auto_class(head: Head) -> Any:
    return getattr(transformers, f"AutoModelFor{head}")


def _exists(head: Head, config: Any) -> bool:
    return type(config) in _auto_class(head)._model_mapping


def _takes_pretrained_weights(head: Head, config: Any) -> bool:
    """Llama's class for questions gives its base another name than the checkpoints do, and would start from noise."""
    classes = (auto._model_mapping.get(type(config), None) for auto in (_auto_class(head), transformers.AutoModel))
    return len({getattr(found, "base_model_prefix", None) for found in classes}) == 1


def _has_head(config: Any, head: Head) -> bool:
    return any(f"For{head}" in name for name in config.architectures or ())
