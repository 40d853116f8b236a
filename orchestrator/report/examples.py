"""A few held-out sentences with the model's guesses, for a person to judge it by."""

from __future__ import annotations

import re
from typing import Any

import torch
import transformers

from orchestrator.config.model import ModelConfig
from orchestrator.errors import InputError
from orchestrator.models.building import architecture_of
from orchestrator.models.loading import register_models

_COUNT, _GUESSES, _NEW_TOKENS = 3, 3, 12
_WORDS = range(7, 15)


def examples_of(folder: str, samples: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Empty for an export that neither fills masks nor continues text."""
    model = load_language_model(folder)
    return try_out(model, transformers.AutoTokenizer.from_pretrained(folder), samples) if model else []


def load_language_model(folder: str) -> Any:
    """The export as a model that fills masks or continues text, or None where it does neither."""
    register_models()
    config = transformers.AutoConfig.from_pretrained(folder)
    try:
        architecture = architecture_of(ModelConfig(), config.to_dict())
    except InputError:  # It has no head for either.
        return None
    if architecture.modeling:
        return None
    headed = (architecture.model_class, architecture.sentence_head and architecture.sentence_head.model_class)
    if architecture.objective not in ("mlm", "clm") or config.architectures[0] not in headed:
        return None
    return getattr(transformers, architecture.model_class).from_pretrained(folder)


def try_out(model: Any, tokenizer: Any, samples: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each has the `text` that the model saw, its `guesses`, and the `answer` that the document has."""
    passages = [passage for sample in samples if (passage := _passage(sample["text"]))]
    # Some encoders, such as FlauBERT, can generate too.
    causal = model.can_generate() and getattr(model.config, "causal", True)
    limit = getattr(model.config, "max_position_embeddings", 512) - _NEW_TOKENS
    fitting = [text for text in passages if 4 < len(_encode(tokenizer, text).input_ids) < limit]
    with torch.no_grad():
        return [(_continue if causal else _fill_mask)(model, tokenizer, text) for text in fitting[:_COUNT]]


def _passage(text: str) -> str:
    """The start of the first sentence that reads as prose."""
    for sentence in re.split(r"(?<=[.!?])\s+|\n\s*\n", text):
        words = sentence.split()[: _WORDS.stop]
        if len(words) >= _WORDS.start and sum(word.isalpha() for word in words) >= len(words) - 2:
            return " ".join(words)
    return text.strip().partition("\n")[0][:30] if " " not in text[:30] else ""


def _encode(tokenizer: Any, text: str) -> Any:
    return tokenizer(text, return_offsets_mapping=True, split_special_tokens=True, verbose=False)


def _fill_mask(model: Any, tokenizer: Any, text: str) -> dict[str, Any]:
    encoded = _encode(tokenizer, text)
    ids, special = encoded.input_ids, set(tokenizer.all_special_ids)
    spans = [(stop - len(text[start:stop].lstrip()), stop) for start, stop in encoded.offset_mapping]
    whole_words = {word.span() for word in re.finditer(r"\w+", text)}

    def fault(place: int) -> tuple[bool, bool, bool, int]:
        """Best is a word that is one piece, then a piece of whole letters, near the middle."""
        span = spans[place]
        is_letters = ids[place] not in special and text[slice(*span)].isalpha()
        return not is_letters, spans.count(span) > 1, span not in whole_words, abs(place - len(ids) // 2)

    place = min(range(len(ids)), key=fault)
    shown = [*ids[:place], tokenizer.mask_token_id, *ids[place + 1 :]]
    logits = model(input_ids=torch.tensor([shown])).logits[0, place, : len(tokenizer)]
    logits[list(special)] = -torch.inf
    start, stop = spans[place]
    return {
        "text": text[:start] + tokenizer.mask_token + text[stop:],
        "guesses": [_spelling(tokenizer, number) for number in logits.topk(_GUESSES).indices.tolist()],
        "answer": text[start:stop],
    }


def _spelling(tokenizer: Any, number: int) -> str:
    """A piece that is a space or a part of a character is shown by its name."""
    text = tokenizer.decode([number]).strip()
    return text if text and "\ufffd" not in text else tokenizer.convert_ids_to_tokens(number)


def _continue(model: Any, tokenizer: Any, text: str) -> dict[str, Any]:
    encoded = _encode(tokenizer, text)
    half = len(encoded.input_ids) // 2
    prompt, cut = torch.tensor([encoded.input_ids[:half]]), encoded.offset_mapping[half][0]
    written = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=_NEW_TOKENS, do_sample=False
    )
    return {
        "text": text[:cut].rstrip() + " …",
        "guesses": [tokenizer.decode(written[0, half:], skip_special_tokens=True).strip()],
        "answer": text[cut:].strip(),
    }
