"""How a model's token states become a text's vector, read from and written as sentence-transformers' files."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from orchestrator.errors import InputError
from orchestrator.pretrained import POOLING_FILES, parse

MODULES, TRANSFORMER, MODEL, POOLING = POOLING_FILES

Mode = Literal["mean", "cls", "lasttoken", "max", "weightedmean"]

# Written in the older spelling, which every release of sentence-transformers reads.
_FLAGS = {
    "mean": "pooling_mode_mean_tokens",
    "cls": "pooling_mode_cls_token",
    "lasttoken": "pooling_mode_lasttoken",
    "max": "pooling_mode_max_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
}
_PATHS = {"Transformer": "", "Pooling": POOLING.partition("/")[0], "Normalize": "2_Normalize"}


@dataclass(frozen=True)
class Pooling:
    mode: str = "mean"
    query_prompt: str = ""
    document_prompt: str = ""
    prompt: str = ""
    """For a text that is neither."""
    lowercase: bool = False
    unit_length: bool = True
    """False for a model that is made for dot products of its vectors as they are."""
    max_length: int | None = None
    dimension: int | None = None
    """A vector is cut to this size."""


def read_pooling(folder: str, mode: str | None) -> Pooling:
    """The defaults for a model that has no such files. `mode` takes the place of its modules."""
    if not Path(folder, MODULES).exists():
        return Pooling(mode or "mean")
    transformer, model, pooling = (
        parse(path.read_bytes(), f"the model's {name}") if (path := Path(folder, name)).exists() else {}
        for name in (TRANSFORMER, MODEL, POOLING)
    )
    try:
        modules = [module["type"].rpartition(".")[2] for module in json.loads(Path(folder, MODULES).read_bytes())]
    except (ValueError, TypeError, KeyError, AttributeError):
        raise InputError(f"the model's {MODULES} should be a JSON list of modules, each with its `type`") from None
    prompts, similarity = model.get("prompts") or {}, model.get("similarity_fn_name") or "cosine"
    flagged = [flag for flag, value in pooling.items() if flag.startswith("pooling_mode_") and value]
    own = pooling.get("pooling_mode") or next((name for name, flag in _FLAGS.items() if flagged == [flag]), flagged)
    obstacles = {
        f"the modules {', '.join(modules)}": modules not in (list(_PATHS), list(_PATHS)[:2]),
        f"the pooling {own}" if pooling else f"no {POOLING}": own not in list(_FLAGS),
        "a pooling that skips the prompt": not pooling.get("include_prompt", True) and any(prompts.values()),
        f"the similarity {similarity}": similarity not in ("cosine", "dot"),
    }
    if not mode and (obstacle := next((what for what, is_met in obstacles.items() if is_met), None)):
        remedy = "Set the task's `pooling` to use its transformer alone"
        raise InputError(f"the model has {obstacle}, so its own vectors cannot be made here. {remedy}")
    return Pooling(
        mode=mode or str(own),
        query_prompt=prompts.get("query") or "",
        document_prompt=prompts.get("document") or prompts.get("passage") or prompts.get("corpus") or "",
        prompt=prompts.get(model.get("default_prompt_name")) or "",
        lowercase=bool(transformer.get("do_lower_case")),
        unit_length=similarity != "dot" or "Normalize" in modules,
        max_length=transformer.get("max_seq_length"),
        dimension=model.get("truncate_dim"),
    )


def write_pooling(folder: str, pooling: Pooling, width: int) -> None:
    prompts = {"query": pooling.query_prompt, "document": pooling.document_prompt, "text": pooling.prompt}
    files: dict[str, Any] = {
        MODULES: [
            {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{name}"}
            for at, (name, path) in enumerate(_PATHS.items())
        ],
        TRANSFORMER: {"max_seq_length": pooling.max_length, "do_lower_case": pooling.lowercase},
        MODEL: {
            "prompts": {name: prompt for name, prompt in prompts.items() if prompt},
            "default_prompt_name": "text" if pooling.prompt else None,
            "similarity_fn_name": "cosine",
        },
        POOLING: {"word_embedding_dimension": width} | {flag: mode == pooling.mode for mode, flag in _FLAGS.items()},
    }
    for name, content in files.items():
        Path(folder, name).parent.mkdir(exist_ok=True)
        Path(folder, name).write_text(json.dumps(content, indent=1))
