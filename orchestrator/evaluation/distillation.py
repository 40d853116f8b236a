"""TinyBERT's task distillation and data augmentation (Jiao et al. 2020)."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import regex
import torch
from torch import Tensor, nn

from orchestrator.data.sampling import mix
from orchestrator.errors import InputError
from orchestrator.evaluation.dataset import Dataset
from orchestrator.evaluation.encoding import by_length
from orchestrator.evaluation.examples import Example, match_with_model
from orchestrator.evaluation.fine_tuning import Session, TaskLoader, fine_tune, run_loop
from orchestrator.evaluation.language_model import LanguageModel, Query, load_language_model
from orchestrator.evaluation.models import outputs_of
from orchestrator.evaluation.tasks.base import Features, SupervisedModel, probabilities
from orchestrator.evaluation.tasks.classification import PairTask, SequenceModel
from orchestrator.objectives.base import Batch
from orchestrator.objectives.distillation import check_pairing, layer_losses, look_inside

CANDIDATES, PERCENT_REPLACED = 15, 40

# The standard `re` would cut a Hindi word at each of its vowel signs.
_WORD, _LETTERS = regex.compile(r"(\w+)"), regex.compile(r"\p{L}[\p{L}\p{M}\u200c\u200d]*")
# In place of a list of English stop words: the commonest words, until they make up this share of the text.
_STOP_WORD_SHARE = 0.35


class Augmenter:
    def __init__(self, language: LanguageModel, texts: Sequence[str]) -> None:
        if language.style != "masked":
            raise InputError("`augment` needs a masked language model: set `augment_with`")
        self._language, tokenizer = language, language.tokenizer
        counts = Counter(word.lower() for text in texts for word in _WORD.findall(text)).most_common()
        covered = np.cumsum([count for _, count in counts])
        self.stop_words = {
            word for (word, _), sum_ in zip(counts, covered, strict=True) if sum_ <= _STOP_WORD_SHARE * covered[-1]
        }
        spelt = [tokenizer.decode([piece]).strip() for piece in range(len(tokenizer))]
        again = language.builder.pieces([f" {word}" for word in spelt])
        whole = [piece for piece, word in enumerate(spelt) if _LETTERS.fullmatch(word) and again[piece] == [piece]]
        self._whole, self._words = torch.tensor(whole, device=language.device), [spelt[piece] for piece in whole]
        self._table = language.model.get_input_embeddings().weight.detach()
        self._directions = torch.nn.functional.normalize(self._table[self._whole], dim=1)

    def candidates(self, parts: list[str]) -> dict[int, list[str]]:
        """For a word of one piece, the best guesses under a mask. For another, its nearest input embeddings."""
        builder, found, queries = self._language.builder, {}, []
        chosen = [
            at for at, part in enumerate(parts) if _LETTERS.fullmatch(part) and part.lower() not in self.stop_words
        ]
        for at, pieces in zip(chosen, builder.pieces([f" {parts[at]}" for at in chosen]), strict=True):
            if len(pieces) > 1:
                found[at] = self._best(self._directions @ self._table[pieces].mean(0))
                continue
            before, after = builder.pieces(["".join(parts[:at]).rstrip(" "), "".join(parts[at + 1 :])])
            before = before[-(builder.room() // 2) :]
            row = builder.frame([*before, self._language.tokenizer.mask_token_id, *after])
            queries.append(Query(at, row.ids, [row.starts[0] + len(before)], []))
        for batch in by_length([len(query.ids) for query in queries], self._language.most_rows):
            rows = [queries[index] for index in batch]
            for query, logits in zip(rows, self._language.logits(rows, list(enumerate(rows))), strict=True):
                found[query.owner] = self._best(logits[self._whole])
        return found

    def _best(self, scores: torch.Tensor) -> list[str]:
        return [self._words[index] for index in scores.topk(min(CANDIDATES, len(scores))).indices.tolist()]

    def variants(self, text: str, count: int, *keys: int) -> list[str]:
        parts = _WORD.split(text)
        variants = [list(parts) for _ in range(count)]
        for at, words in self.candidates(parts).items():
            for variant, bits in zip(variants, mix(*keys, at, np.arange(count)).tolist(), strict=True):
                if bits % 100 < PERCENT_REPLACED:
                    variant[at] = words[bits // 100 % len(words)]
        return ["".join(variant) for variant in variants]


def augmented(examples: Sequence[Example], language: LanguageModel, count: int, seed: int) -> list[Example]:
    """Each example, and up to `count` copies that differ from it and from each other."""
    augmenter, result = Augmenter(language, [text for example in examples for text in example.texts]), []
    for number, example in enumerate(examples):
        columns = [augmenter.variants(text, count, seed, number, at) for at, text in enumerate(example.texts)]
        distinct = dict.fromkeys([tuple(example.texts), *zip(*columns, strict=True)])
        result += [replace(example, texts=list(texts)) for texts in distinct]
    return result


class _LayerLoss(nn.Module):
    def __init__(self, student: SupervisedModel, teacher: SupervisedModel) -> None:
        super().__init__()
        self.network = student.network
        self._teacher = (teacher.network.eval(),)  # In a tuple, so that it is no submodule and is not trained.
        self.projection = nn.Linear(student.config.hidden_size, teacher.config.hidden_size, device=student.device)

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        student, _ = look_inside(self.network.model.base_model, **self.network.inputs_of(batch))
        with torch.no_grad():
            teacher, _ = look_inside(self._teacher[0].model.base_model, **self._teacher[0].inputs_of(batch))
        heads = self.network.model.config.num_attention_heads
        losses = layer_losses(student, teacher, self.projection, heads, batch["attention_mask"].bool())
        return {term: loss * batch["weight"] for term, loss in losses.items()}


class _LayerLoader(TaskLoader):
    def label_counts(self, batch: Batch) -> dict[str, float]:
        lengths = batch["attention_mask"].sum(1) * int(batch["weight"])
        return dict.fromkeys(("embeddings", "states"), float(lengths.sum())) | {"attention": float(lengths @ lengths)}


def distil(folders: Mapping[str, str], student: SupervisedModel, data: Dataset, session: Session) -> dict[str, Any]:
    """`folders` has the fine-tuned `teacher`, and the `augmenter` if there is one."""
    task, seed = student.task, session.seed
    assert isinstance(task, PairTask) and task.distillation
    settings = task.distillation
    if not isinstance(student, SequenceModel):
        raise InputError("an encoder-decoder cannot be the student of `distillation`")
    try:
        teacher = type(student).restore(folders["teacher"], task, replace(student.setup), student.device)
        if settings.layer_epochs:
            check_pairing(student.config, teacher.config)
            if student.tokenizer.get_vocab() != teacher.tokenizer.get_vocab():
                raise InputError("has another vocabulary than the student: set `layer_epochs: 0`")
        outputs = outputs_of(teacher.config)
        names = match_with_model(data.train, outputs) if data.labels else {}
    except InputError as error:
        raise InputError(f"as a teacher, {error}") from None
    teacher.group, examples = student.group, data.train
    if settings.augment:
        session.report(0, "augmenting")
        language = load_language_model(
            folders["augmenter"], student.setup.max_length, task.micro_batch_size, student.device
        )
        examples = augmented(examples, language, settings.augment, seed)
    items: Sequence[Features] = student.features(examples)
    if names:  # A regression keeps its own labels, as in the authors' code.
        scores = np.stack([sum(own) for own in teacher.score_groups(teacher.rows(examples))])
        absent = np.full(len(scores), -np.inf)
        ordered = np.stack([scores[:, outputs.index(names[one])] if one in names else absent for one in data.labels], 1)
        items = [item._replace(target=probabilities(own)) for item, own in zip(items, ordered, strict=True)]

    first, layers = settings.layer_epochs / (settings.layer_epochs + task.epochs), []
    if settings.layer_epochs:
        constant = {"learning_rate": settings.layer_learning_rate, "warmup_share": 0, "final_rate_share": 1}
        loader, criterion = _LayerLoader(student, items, seed, False), _LayerLoss(student, teacher)
        part = session.part("layers", 0, first)
        try:
            layers = run_loop(student, criterion, loader, settings.layer_epochs, constant, [], part)["epochs"]
        except InputError as error:
            raise InputError(f"in learning the teacher's layers: {error}") from None
    record = fine_tune(student, data, session.part("predictions", first, 1 - first), items)
    return record | {"layer_epochs": layers, "augmented_examples": len(examples)}
