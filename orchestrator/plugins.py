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
_MODULES |= dict.fromkeys(("InputFile", "choose_files", "find_files", "open_input"), "store.inputs")
_MODULES |= dict.fromkeys(("Check", "at_least", "at_most"), "corpus.filters")
_MODULES |= {"FileSource": "corpus.sources", "Document": "corpus.document", "Context": "corpus.filtering"}

# Tokenizers.
_MODULES |= {"TokenizerKind": "tokenization.kinds"}

# Architectures and objectives.
_MODULES |= dict.fromkeys(("Architecture", "Decoder", "Keys", "Shape", "matrix_weights"), "models.architectures")
_MODULES |= dict.fromkeys(("Objective", "Batch", "Problems"), "objectives.base")
_MODULES |= dict.fromkeys(("EncoderObjective", "MaskingObjective", "MaskedLM"), "objectives.masked_lm")
_MODULES |= {"CausalLM": "objectives.causal_lm", "Learner": "models.forward", "register_model": "models.loading"}
_MODULES |= dict.fromkeys(("Cut", "PackedSequences", "Rows"), "data.packing")
_MODULES |= dict.fromkeys(("Examples", "compiled", "mix"), "data.sampling")
_MODULES |= {"Vocabulary": "tokenization.text"}
_MODULES |= dict.fromkeys(("Config", "KnowledgeConfig"), "config.schema")
_MODULES |= dict.fromkeys(("How", "Location"), "config.section")
_MODULES |= {"NeverIgnored": "config.model", "InputError": "errors"}

# An objective's own steps, and the files that they read.
_MODULES |= dict.fromkeys(("Result", "Step", "check_format"), "steps.step")
_MODULES |= dict.fromkeys(("WORK", "Job"), "steps.job")
_MODULES |= dict.fromkeys(("FORMAT", "SAMPLES", "Part"), "data.shards")
_MODULES |= dict.fromkeys(("Folder", "StoredFile", "downloaded"), "store.folder")
_MODULES |= dict.fromkeys(("FileCache", "view_tensors"), "store.cache")
_MODULES |= dict.fromkeys(("Input", "opened", "read_text"), "corpus.inputs")
_MODULES |= dict.fromkeys(("FORMATS", "Options", "open_content", "records_of"), "corpus.sources.formats")
_MODULES |= {"Damage": "corpus.sources.records"}
_MODULES |= dict.fromkeys(("find_layout", "read_rows"), "corpus.sources.tables")
_MODULES |= {"open_encoder": "tokenization.encoder"}
_MODULES |= {"InputBuilder": "evaluation.encoding"}
_MODULES |= {"read_dataset": "evaluation.dataset"}

# Task kinds.
_MODULES |= {"Task": "config.evaluate"}
_MODULES |= dict.fromkeys(["Example", "label_of", "name_of", "texts_of"], "evaluation.examples")
_MODULES |= dict.fromkeys(["Features", "SupervisedModel", "SupervisedTask", "TaskModel"], "evaluation.tasks.base")
_MODULES |= dict.fromkeys(["Classification", "Regression", "SequenceModel"], "evaluation.tasks.classification")
_MODULES |= {"ZeroShotModel": "evaluation.tasks.zero_shot"}

# Launchers.
_MODULES |= dict.fromkeys(["COMMAND", "VARIABLE", "Handle", "JobSpec", "JobState", "Launcher"], "launch.launcher")

__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"orchestrator.plugins has no {name}; it has {', '.join(_MODULES)}")
    return pkgutil.resolve_name(f"orchestrator.{_MODULES[name]}:{name}")
