"""The models that transformers has no class for. Importing this makes its Auto classes load them."""

from __future__ import annotations

from typing import Any

import transformers

from orchestrator.models.own.elmo import ElmoModel

_MODELS = {model.__name__: model for model in (ElmoModel,)}

for _model in _MODELS.values():
    transformers.AutoConfig.register(_model.config_class.model_type, _model.config_class, exist_ok=True)
    transformers.AutoModel.register(_model.config_class, _model, exist_ok=True)


def class_named(name: str) -> Any:
    """Ours or transformers'."""
    return _MODELS.get(name) or getattr(transformers, name)
