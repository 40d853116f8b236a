"""The models that transformers has no class for. Importing this makes its Auto classes load them."""

from __future__ import annotations

from typing import Any

import transformers

from orchestrator.models.own.elmo import ElmoModel
from orchestrator.models.own.ernie import EntityBertForPreTraining, EntityBertForSequenceClassification, EntityBertModel
from orchestrator.models.own.kagnet import KagnetForMultipleChoice

_AUTO_CLASSES: dict[Any, str] = {
    ElmoModel: "AutoModel",
    EntityBertModel: "AutoModel",
    EntityBertForPreTraining: "AutoModelForPreTraining",
    EntityBertForSequenceClassification: "AutoModelForSequenceClassification",
    KagnetForMultipleChoice: "AutoModelForMultipleChoice",
}
OWN_MODELS = {model.__name__: model for model in _AUTO_CLASSES}

for _model, _auto in _AUTO_CLASSES.items():
    transformers.AutoConfig.register(_model.config_class.model_type, _model.config_class, exist_ok=True)
    getattr(transformers, _auto).register(_model.config_class, _model, exist_ok=True)


def class_named(name: str) -> Any:
    """Ours or transformers'."""
    return OWN_MODELS.get(name) or getattr(transformers, name)
