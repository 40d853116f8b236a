"""The metrics, as rates from 0 to 1, and what counts as a word when texts are compared."""

from __future__ import annotations

import math
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from statistics import fmean
from typing import Any

import regex

from orchestrator.config.corpus import UNKNOWN

_ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)
_OTHER_PUNCTUATION = regex.compile(r"(?V1)[\p{P}--\p{ASCII}]")
_INVISIBLE = regex.compile(r"\p{Cf}")
_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+")
_HAN = regex.compile(r"(?V1)[\p{Han}&&[\p{L}\p{Nl}]]\p{M}*")
_WORDS_TO_TELL_BY = 8
_ENGLISH_SET_FROM = 0.9


def spaced(text: str) -> str:
    """With spaces between the words of scripts that have none. A Han character is a word, as in MLQA's script."""
    from orchestrator.corpus.words import with_spaces  # It imports numba.

    return with_spaces(_HAN.sub(r" \g<0> ", text))


def answer_words(text: str, english: bool) -> list[str]:
    """For English, exactly those of SQuAD's script."""
    if english:
        return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_ASCII_PUNCTUATION)).split()
    return spaced(_OTHER_PUNCTUATION.sub("", _folded(text)).translate(_ASCII_PUNCTUATION)).split()


def summary_words(text: str) -> list[str]:
    """On ASCII text these are rouge-score's own, which would drop every other letter."""
    return _WORD.findall(spaced(_folded(text)))


def for_bleu(text: str) -> str:
    """sacreBLEU's usual tokenizer parts only ASCII punctuation from words."""
    return spaced(_OTHER_PUNCTUATION.sub(r" \g<0> ", text))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).casefold()


def are_english(answers: Sequence[Sequence[str]], contexts: Sequence[str] = ()) -> list[bool]:
    """For each example, by its right answers, and by its context where those are too short to tell.

    In a set that is nearly all English, the rest are quotations and the detector's mistakes.
    """
    found = []
    for own, context in zip(answers, contexts or [""] * len(answers), strict=True):
        answer = max(own, key=len, default="")
        if regex.search(r"\p{L}", answer) and not regex.search(r"\p{Latin}", answer):
            found.append(False)
        else:
            found.append(_is_english(context if context and len(answer.split()) < _WORDS_TO_TELL_BY else answer))
    return [True] * len(found) if sum(found) >= _ENGLISH_SET_FROM * len(found) else found


@lru_cache(256)  # Questions share their passages.
def _is_english(text: str) -> bool:
    from orchestrator.corpus.languages import guess_with_cld2

    language = guess_with_cld2(text)[0].language
    return language == "en" or (language == UNKNOWN and text.isascii())


Metrics = dict[str, float]
OF_LABELS = ("accuracy", "f1", "macro_f1", "matthews")

_ENTITY_TAG = re.compile(r"O|[BIMESLU](-.+)?")


def accuracy(gold: Sequence[Any], predicted: Sequence[Any]) -> float:
    return fmean(one == other for one, other in zip(gold, predicted, strict=True))


def of_labels(
    gold: list[str], predicted: list[str], positive: str | None = None, negative: str | None = None
) -> Metrics:
    from sklearn.metrics import f1_score, matthews_corrcoef

    present = sorted({*gold, *predicted})
    macro = f1_score(gold, predicted, average="macro", zero_division=0)
    pooled = [positive] if positive else [label for label in present if label != negative] if negative else None
    return {
        "accuracy": accuracy(gold, predicted),
        "f1": float(
            macro
            if pooled is None
            else f1_score(gold, predicted, labels=pooled or [""], average="micro", zero_division=0)
        ),
        "macro_f1": float(macro),
        "matthews": float(matthews_corrcoef(gold, predicted)) if len(present) > 1 else 0.0,
    }


def of_label_sets(gold: list[list[str]], predicted: list[list[str]]) -> Metrics:
    """Entity typing's three (Ling and Weld 2012): strict accuracy, and F1 pooled and of the examples' means."""
    pairs = [(set(one), set(other)) for one, other in zip(gold, predicted, strict=True)]
    shared = sum(len(one & other) for one, other in pairs)
    precision = fmean(len(one & other) / max(len(other), 1) for one, other in pairs)
    recall = fmean(len(one & other) / max(len(one), 1) for one, other in pairs)
    return {
        "accuracy": fmean(one == other for one, other in pairs),
        "f1": 2 * shared / max(sum(len(one) + len(other) for one, other in pairs), 1),
        "macro_f1": _harmonic(precision, recall),
    }


def macro_f1_of_sets(gold: list[list[str]], predicted: list[list[str]]) -> float:
    """The mean over the labels that occur, as is usual for multi-label classification."""
    wanted, found = (Counter(name for names in side for name in set(names)) for side in (gold, predicted))
    right = Counter(name for one, other in zip(gold, predicted, strict=True) for name in {*one} & {*other})
    return fmean([2 * right[name] / count for name, count in (wanted + found).items()] or [0.0])


def of_numbers(gold: list[float], predicted: list[float]) -> Metrics:
    from scipy import stats

    if len(set(gold)) < 2 or len(set(predicted)) < 2:  # Nothing correlates with a constant.
        return {"pearson": 0.0, "spearman": 0.0}
    return {
        "pearson": float(stats.pearsonr(gold, predicted)[0]),
        "spearman": float(stats.spearmanr(gold, predicted)[0]),
    }


@cache
def is_entity_tag(tag: str) -> bool:
    return bool(_ENTITY_TAG.fullmatch(tag))


def are_entity_tags(tags: Sequence[str]) -> bool:
    return all(map(is_entity_tag, tags)) and any(tag[0] in "BI" for tag in tags)


def entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Each entity's type, first word and end, as conlleval reads IOB1, IOB2 and IOBES: a stray `I-` begins one.

    BMES spells `I-` as `M-`.
    """
    found: list[tuple[str, int, int]] = []
    is_open = False
    for index, tag in enumerate(tags):
        prefix, _, name = tag.partition("-")
        if is_open and prefix in "IMEL" and name == found[-1][0]:
            found[-1] = (name, found[-1][1], index + 1)
        elif tag != "O":
            found.append((name, index, index + 1))
        is_open = prefix in "BIM"
    return found


def of_tags(gold: list[list[str]], predicted: list[list[str]], of_entities: bool) -> Metrics:
    scores = {"accuracy": accuracy(*([tag for tags in side for tag in tags] for side in (gold, predicted)))}
    if not of_entities:
        return scores
    wanted, found = (
        {(at, *one) for at, tags in enumerate(side) for one in entities(tags)} for side in (gold, predicted)
    )
    precision, recall = (len(wanted & found) / max(len(side), 1) for side in (found, wanted))
    return {"f1": _harmonic(precision, recall), "precision": precision, "recall": recall} | scores


def match_answer(answers: Sequence[str], predicted: str, english: bool | None = None) -> tuple[float, float]:
    """SQuAD's exact match and F1, each against the answer that suits it best. No answer is the empty text."""
    english = are_english([answers])[0] if english is None else english
    words, best = answer_words(predicted, english), (0.0, 0.0)
    for gold in [gold for answer in answers if (gold := answer_words(answer, english))] or [[]]:
        shared = (Counter(gold) & Counter(words)).total()
        f1 = 2 * shared / (len(gold) + len(words)) if gold or words else 1.0
        best = max(best[0], float(gold == words)), max(best[1], f1)
    return best


def of_answers(
    gold: list[list[str]], predicted: list[str], contexts: Sequence[str] = (), leave_one_out: bool = False
) -> Metrics:
    return {name: fmean(own) for name, own in of_each_answer(gold, predicted, contexts, leave_one_out).items()}


def of_each_answer(
    gold: list[list[str]], predicted: list[str], contexts: Sequence[str] = (), leave_one_out: bool = False
) -> dict[str, Sequence[float]]:
    """`contexts` tell the language. CoQA leaves each answer out in turn, so that people can be scored alike."""
    scores = []
    for answers, text, english in zip(gold, predicted, are_english(gold, contexts), strict=True):
        subsets = [answers[:at] + answers[at + 1 :] for at in range(len(answers))]
        matches = [
            match_answer(subset, text, english) for subset in (subsets if leave_one_out and answers[1:] else [answers])
        ]
        scores.append([fmean(column) for column in zip(*matches, strict=True)])
    return dict(zip(("exact_match", "f1"), zip(*scores, strict=True), strict=True))


OF_RANKINGS = ("ndcg@10", "recall@1", "recall@10", "mrr")
DEPTH = 10


def of_each_ranking(
    gold: Sequence[Mapping[str, float]], rankings: Sequence[Sequence[str]]
) -> dict[str, Sequence[float]]:
    """`gold` has each judged document's gain, which counts linearly, as in trec_eval. MRR ends at rank 10 too."""

    def discounted(gains: Sequence[float]) -> float:
        return sum(max(gain, 0) / math.log2(rank + 1) for rank, gain in enumerate(gains[:DEPTH], 1))

    scores = []
    for judged, ranking in zip(gold, rankings, strict=True):
        gains = [judged.get(name, 0) for name in ranking[:DEPTH]]
        hits, relevant = [gain > 0 for gain in gains], sum(gain > 0 for gain in judged.values())
        ndcg = discounted(gains) / discounted(sorted(judged.values(), reverse=True))
        reciprocal = 1 / (hits.index(True) + 1) if any(hits) else 0.0
        scores.append((ndcg, sum(hits[:1]) / relevant, sum(hits) / relevant, reciprocal))
    return dict(zip(OF_RANKINGS, zip(*scores, strict=True), strict=True))


class _RougeWords:
    def __init__(self, english: bool) -> None:
        from nltk.stem.porter import PorterStemmer

        self._stem = PorterStemmer().stem if english else str

    def tokenize(self, text: str) -> list[str]:
        return [self._stem(word) if len(word) > 3 and word.isascii() else word for word in summary_words(text)]


def of_texts(gold: list[list[str]], predicted: list[str], contexts: Sequence[str] = ()) -> Metrics:
    """ROUGE's F1 against each example's best reference, and corpus BLEU against them all."""
    from rouge_score.rouge_scorer import RougeScorer
    from sacrebleu import BLEU

    names, english = ["rouge1", "rouge2", "rougeL"], are_english(gold, contexts)
    scorers = {one: RougeScorer(names, tokenizer=_RougeWords(one)) for one in set(english)}
    rouge = [scorers[one].score_multi(own, text) for own, text, one in zip(gold, predicted, english, strict=True)]
    if not all(english):
        gold, predicted = [list(map(for_bleu, own)) for own in gold], list(map(for_bleu, predicted))
    streams = [[own[at] if at < len(own) else None for own in gold] for at in range(max(map(len, gold)))]
    letters = "".join(word for own in gold for word in own[0].split())
    is_chinese = len(regex.findall(r"\p{Han}", letters)) > len(letters) / 4
    bleu = BLEU(force=True, tokenize="zh" if is_chinese else "13a").corpus_score(predicted, streams)  # type: ignore[arg-type]
    return {name: fmean(one[name].fmeasure for one in rouge) for name in names} | {"bleu": min(bleu.score / 100, 1)}


def _harmonic(one: float, other: float) -> float:
    return 2 * one * other / (one + other) if one + other else 0.0
