"""Opens a stored model with transformers, and tells what kind of model it is."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import AddedToken, processors
from transformers.models.auto import modeling_auto

import orchestrator.models.own  # noqa: F401  (It registers the models that transformers lacks.)
from orchestrator.errors import InputError
from orchestrator.steps.result import Result
from orchestrator.store.filesystem import connect, is_local
from orchestrator.store.scratch import downloaded

START, DELIMITER, EXTRACT = "<|start|>", "<|delimiter|>", "<|extract|>"
SETUP = "orchestrator_task"
"""The key of a fine-tuned model's config.json that holds what it needs of its task."""

_LONGEST_UNSTATED = 1024
_GENERIC = "PreTrainedTokenizerFast"
# Parts of a task's head that transformers keeps inside the base model.
_ON_TOP = re.compile("pooler|qa_outputs")


@contextmanager
def local_folder(result: Result, prefix: str = "") -> Iterator[str]:
    """The checked files of `result` under `prefix`. In a local store they are used where they lie."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if is_local(result.url):
        for file in result.files_under(prefix):
            file.verify()
        yield str(Path(connect(result.url)[1], prefix))
        return
    with downloaded({file.url.rpartition("/")[2]: file for file in result.files_under(prefix)}) as scratch:
        yield scratch


def style_of(config: Any) -> str:
    """`seq2seq`, `causal`, `masked`, or `other` for one that predicts no tokens in these ways."""
    if config.is_encoder_decoder:
        return "seq2seq"
    if config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return "causal" if getattr(config, "is_decoder", False) or getattr(config, "causal", False) else "masked"
    is_causal = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and config.model_type != "xlnet"
    return "causal" if is_causal else "other"


def load_config(folder: str) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(folder)
    except (OSError, ValueError) as error:
        raise InputError(f"transformers cannot load the model: {str(error).splitlines()[0]}") from None


def load_tokenizer(folder: str, config: Any) -> Any:
    """Also gives `config` a token to pad with, which GPT-2 lacks."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"transformers cannot load the model's tokenizer: {error}") from None
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    if getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = tokenizer.pad_token_id
    # A fine-tuned model's tokenizer cuts where its task did, and another task may want more.
    tokenizer.model_max_length = getattr(config, SETUP, {}).get("longest_input", tokenizer.model_max_length)
    return tokenizer


def save_tokenizer(tokenizer: Any, folder: str, **settings: Any) -> None:
    """`settings` become the defaults of the saved tokenizer. `folder` has the model's config.json already."""
    tokenizer.save_pretrained(folder)
    path = Path(folder, "tokenizer_config.json")
    settings = json.loads(path.read_bytes()) | settings
    if type(tokenizer) is transformers.PreTrainedTokenizerFast:
        settings["tokenizer_class"] = _GENERIC  # The name that every release of transformers knows.
        # For a few models, such as Qwen2, transformers heeds that name only beside an `auto_map`.
        again = transformers.AutoTokenizer.from_pretrained(folder)
        if str(again.backend_tokenizer.pre_tokenizer) != str(tokenizer.backend_tokenizer.pre_tokenizer):
            settings["auto_map"] = {"AutoTokenizer": [None, f"transformers.{_GENERIC}"]}
    path.write_text(json.dumps(settings, indent=1))


def load_model(auto_class: Any, folder: str, config: Any, new_head: bool = False) -> Any:
    """In fp32, whatever it was saved in. transformers would make up the weights that are missing."""
    model, found = auto_class.from_pretrained(
        folder, config=config, dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=new_head
    )
    inner = {id(weight) for name, weight in model.base_model.named_parameters() if not _ON_TOP.search(name)}
    needed = {name for name, weight in model.named_parameters() if not new_head or id(weight) in inner}
    if missing := needed & set(found["missing_keys"]):
        raise InputError(f"the model cannot serve as a {type(model).__name__}: it has no weights for {min(missing)}")
    return model


def longest_input(model: Any, tokenizer: Any) -> int:
    positions = getattr(model.config, "max_position_embeddings", None) or 0
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if getattr(table, "padding_idx", None) is not None:  # RoBERTa counts positions from after its padding token.
        positions -= table.padding_idx + 1  # type: ignore[union-attr]
    stated = [length for length in (positions, tokenizer.model_max_length) if 0 < length < 10**9]
    return min(stated, default=_LONGEST_UNSTATED)


@torch.no_grad()
def add_tokens(model: Any, tokenizer: Any, spellings: Sequence[str]) -> None:
    new = [spelling for spelling in spellings if spelling not in tokenizer.get_vocab()]
    if not new:
        return
    if model.get_input_embeddings().num_embeddings < tokenizer.vocab_size:
        raise InputError(f"the model has no table of its tokens, so it cannot learn {' or '.join(new)}")
    known = model.get_input_embeddings().weight[: len(tokenizer)]
    drawn = known.mean(0) + known.std(0) * torch.randn(len(new), known.shape[1])
    tokenizer.add_tokens([AddedToken(one, lstrip=True, normalized=False, special=True) for one in new])
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.get_input_embeddings().weight[tokenizer.convert_tokens_to_ids(new)] = drawn


def with_gpt1_tokens(model: Any, tokenizer: Any) -> Any:
    """A tokenizer that frames text as `start A delimiter B extract`, and still does when it is loaded again."""
    add_tokens(model, tokenizer, (START, DELIMITER, EXTRACT))
    backend = tokenizer.backend_tokenizer
    backend.post_processor = processors.TemplateProcessing(
        single=f"{START} $A {EXTRACT}",
        pair=f"{START} $A {DELIMITER} $B {EXTRACT}",
        special_tokens=[(spelling, backend.token_to_id(spelling)) for spelling in (START, DELIMITER, EXTRACT)],
    )
    return around(backend, tokenizer, ["input_ids", "attention_mask"])


def around(backend: Any, tokenizer: Any, input_names: list[str]) -> Any:
    """`tokenizer` with a changed backend. The generic class keeps it, where a model's own class would build it anew."""
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_max_length=tokenizer.model_max_length,
        model_input_names=input_names,
        **tokenizer.special_tokens_map,
    )
