"""A few held-out sentences with the model's guesses, for a person to judge it by."""

from __future__ import annotations

import re
from typing import Any

import torch

_COUNT, _GUESSES, _NEW_TOKENS = 3, 3, 12
_WORDS = range(7, 15)


def try_out(model: Any, tokenizer: Any, samples: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each has the `text` that the model saw, its `guesses`, and the `answer` that the document has."""
    passages = [passage for sample in samples if (passage := _passage(sample["text"]))]
    show = _continue if model.can_generate() else _fill_mask
    limit = model.config.max_position_embeddings - _NEW_TOKENS
    with torch.no_grad():
        return [
            show(model, tokenizer, ids)
            for text in passages[:_COUNT]
            if 4 < len(ids := tokenizer(text).input_ids) < limit
        ]


def _passage(text: str) -> str:
    """The start of the first sentence that reads as prose."""
    for sentence in re.split(r"(?<=[.!?])\s+|\n\s*\n", text):
        words = sentence.split()[: _WORDS.stop]
        if len(words) >= _WORDS.start and sum(word.isalpha() for word in words) >= len(words) - 2:
            return " ".join(words)
    return text.strip().partition("\n")[0][:40] if " " not in text[:40] else ""


def _fill_mask(model: Any, tokenizer: Any, ids: list[int]) -> dict[str, Any]:
    pieces = [tokenizer.decode([number]) for number in ids]
    whole_words = [
        place
        for place in range(1, len(ids) - 2)
        if pieces[place][:1] == pieces[place + 1][:1] == " " and pieces[place].strip().isalpha()
    ]
    place = min(whole_words or range(1, len(ids) - 1), key=lambda place: abs(place - len(ids) // 2))
    shown = [*ids[:place], tokenizer.mask_token_id, *ids[place + 1 :]]
    best = model(input_ids=torch.tensor([shown])).logits[0, place, : len(tokenizer)].topk(_GUESSES).indices
    gap = " " * pieces[place].startswith(" ") + tokenizer.mask_token
    return {
        "text": tokenizer.decode(ids[1:place]) + gap + tokenizer.decode(ids[place + 1 : -1]),
        "guesses": [(piece := tokenizer.decode([number])).strip() or piece for number in best.tolist()],
        "answer": pieces[place].strip(),
    }


def _continue(model: Any, tokenizer: Any, ids: list[int]) -> dict[str, Any]:
    half = len(ids) // 2
    prompt = torch.tensor([ids[:half]])
    written = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=_NEW_TOKENS, do_sample=False
    )
    return {
        "text": tokenizer.decode(ids[:half]) + " …",
        "guesses": [tokenizer.decode(written[0, half:], skip_special_tokens=True).strip()],
        "answer": tokenizer.decode(ids[half:]).strip(),
    }
