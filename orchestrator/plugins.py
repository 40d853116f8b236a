"""The names that a user's own components are written against. docs/extending.md shows how.

Each is imported at its first use, so that a plugin loads only what it needs.
"""

from __future__ import annotations

import pkgutil
from typing import Any

_MODULES: dict[str, str] = {}
"""By public name, the module that defines it."""

# Optimisers.
_MODULES |= {"Optimizer": "training.optimizers"}

# Sources and filters.
_MODULES |= dict.fromkeys(("Source", "SourceContext", "Filter", "Files"), "config.corpus")
_MODULES |= dict.fromkeys(("Record", "Drop"), "corpus.sources.records")
_MODULES |= dict.fromkeys(("InputFile", "find_files", "open_input"), "store.inputs")
_MODULES |= dict.fromkeys(("Check", "at_least", "at_most"), "corpus.filters")
_MODULES |= {"FileSource": "corpus.sources", "Document": "corpus.document", "Context": "corpus.filtering"}

# Tokenizers.
_MODULES |= {"TokenizerKind": "tokenization.kinds"}

# Architectures and objectives.

# Task kinds.
_MODULES |= {"Task": "config.evaluate"}
_MODULES |= dict.fromkeys(["Example", "label_of", "name_of", "texts_of"], "evaluation.examples")
_MODULES |= dict.fromkeys(["Features", "SupervisedModel", "SupervisedTask", "TaskModel"], "evaluation.tasks.base")
_MODULES |= dict.fromkeys(["Classification", "Regression", "SequenceModel"], "evaluation.tasks.classification")
_MODULES |= {"ZeroShotModel": "evaluation.tasks.likelihood"}

# Launchers.

__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"orchestrator.plugins has no {name}; it has {', '.join(_MODULES)}")
    return pkgutil.resolve_name(f"orchestrator.{_MODULES[name]}:{name}")
