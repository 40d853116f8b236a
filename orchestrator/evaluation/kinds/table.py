"""The kinds by name."""

from __future__ import annotations

from orchestrator.evaluation.kinds.answering import QuestionAnswering
from orchestrator.evaluation.kinds.base import Kind
from orchestrator.evaluation.kinds.likelihood import LastWord, Perplexity
from orchestrator.evaluation.kinds.prompt import Prompt
from orchestrator.evaluation.kinds.relation import Relation
from orchestrator.evaluation.kinds.sequences import Classification, MultipleChoice, Regression
from orchestrator.evaluation.kinds.tagging import Tagging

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
