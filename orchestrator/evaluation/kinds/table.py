"""The kinds by name."""

from __future__ import annotations

from orchestrator.evaluation.kinds.answering import QuestionAnswering
from orchestrator.evaluation.kinds.base import Kind
from orchestrator.evaluation.kinds.likelihood import LastWord, Perplexity
from orchestrator.evaluation.kinds.prompt import Prompt
from orchestrator.evaluation.kinds.relation import Relation
from orchestrator.evaluation.kinds.sequences import Classification, MultipleChoice, Regression
from orchestrator.evaluation.kinds.tagging import Tagging
from orchestrator.evaluation.kinds.text_to_text import USUAL_METRICS, TextToText
from orchestrator.evaluation.models import load_config

KINDS: dict[str, type[Kind]] = {
    "classification": Classification,
    "regression": Regression,
    "multiple_choice": MultipleChoice,
    "question_answering": QuestionAnswering,
    "tagging": Tagging,
    "relation": Relation,
    "perplexity": Perplexity,
    "last_word": LastWord,
    "prompt": Prompt,
}


def kind_for(name: str, folder: str) -> type[Kind]:
    """An encoder-decoder that can write its answer does so. One with a head, or frozen, is used like an encoder."""
    config = load_config(folder)
    writes = config.is_encoder_decoder and any("ConditionalGeneration" in one for one in config.architectures or ())
    return TextToText if writes and name in USUAL_METRICS else KINDS[name]
