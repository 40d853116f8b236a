"""Maps the names in a config to components, ours and the user's alike.

A name is looked up in `BUILT_IN`, then among the entry points of the group `orchestrator.<group>`, or is itself
`module:Class`. An architecture may also be any model type of transformers. Only the component that is asked for is
imported.
"""

from __future__ import annotations

import inspect
import os
import pkgutil
import sys
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import xxhash

from orchestrator.errors import did_you_mean

BUILT_IN: dict[str, dict[str, str]] = {}
"""By group and name, `module:Class` within this package."""

BUILT_IN["source"] = {
    "path": "corpus.sources.path:PathSource",
    "docstrings": "corpus.sources.docstrings:DocstringsSource",
    "crawl": "corpus.sources.crawler:CrawlSource",
    "commoncrawl": "corpus.sources.commoncrawl:CommonCrawlSource",
}

BUILT_IN["filter"] = {
    "auto": "corpus.filters.presets:AutoPreset",
    "fineweb": "corpus.filters.presets:FinewebPreset",
    "gopher": "corpus.filters.presets:GopherPreset",
    "c4": "corpus.filters.presets:C4Preset",
    "oscar": "corpus.filters.presets:OscarPreset",
    "oscar2019": "corpus.filters.presets:Oscar2019Preset",
    "finbert": "corpus.filters.presets:FinbertPreset",
    "language": "corpus.filters.language:DocumentLanguage",
    "language_by_line": "corpus.filters.language:LanguageByLine",
    "lines_in_language": "corpus.filters.language:LinesInLanguage",
    "junk": "corpus.filters.quality:Junk",
    "gopher_repetition": "corpus.filters.quality:GopherRepetition",
    "gopher_quality": "corpus.filters.quality:GopherQuality",
    "c4_quality": "corpus.filters.quality:C4Quality",
    "fineweb_quality": "corpus.filters.quality:FinewebQuality",
    "keywords": "corpus.filters.quality:Keywords",
    "character_ratios": "corpus.filters.quality:CharacterRatios",
    "long_lines": "corpus.filters.quality:LongLines",
    "annotations": "corpus.filters.quality:Annotations",
    "url_blocklist": "corpus.filters.blocklists:UrlBlocklist",
    "word_blocklist": "corpus.filters.blocklists:WordBlocklist",
    "quality_classifier": "corpus.filters.classifier:QualityClassifier",
    "mask_personal_data": "corpus.filters.rewriting:MaskPersonalData",
    "fix_unicode": "corpus.filters.rewriting:FixUnicode",
    "normalize_tweets": "corpus.filters.rewriting:NormalizeTweets",
    "normalize_arabic": "corpus.filters.rewriting:NormalizeArabic",
    "python": "corpus.filters.python:PythonFilter",
}

BUILT_IN["tokenizer"] = {
    "unigram": "tokenization.kinds:Unigram",
    "bpe": "tokenization.kinds:Bpe",
    "unigram_wordpiece": "tokenization.kinds:UnigramWordPiece",
    "bpe_wordpiece": "tokenization.kinds:BpeWordPiece",
    "trimmed_wordpiece": "tokenization.kinds:TrimmedWordPiece",
    "wordpiece": "tokenization.kinds:WordPiece",
    "word_bpe": "tokenization.kinds:WordBpe",
    "byte_bpe": "tokenization.kinds:ByteBpe",
}

BUILT_IN["architecture"] = {
    "bert": "models.architectures:Bert",
    "roberta": "models.architectures:Roberta",
    "albert": "models.architectures:Albert",
    "camembert": "models.architectures:Camembert",
    "xlm-roberta": "models.architectures:XlmRoberta",
    "flaubert": "models.architectures:Flaubert",
    "modernbert": "models.architectures:ModernBert",
    "distilbert": "models.architectures:DistilBert",
    "electra": "models.architectures:Electra",
    "gpt1": "models.architectures:Gpt1",
    "gpt2": "models.architectures:Gpt2",
    "gpt3": "models.architectures:Gpt3",
    "llama": "models.architectures:Llama",
    "reformer": "models.architectures:Reformer",
    "t5": "models.architectures:T5",
    "xlnet": "models.architectures:XLNet",
    "elmo": "contrib.elmo:Elmo",
}

BUILT_IN["objective"] = {
    "mlm": "objectives.masked_lm:MaskedLM",
    "clm": "objectives.causal_lm:CausalLM",
    "replaced_tokens": "objectives.replaced_tokens:ReplacedTokenDetection",
    "distillation": "objectives.distillation:LogitDistillation",
    "layer_distillation": "objectives.distillation:LayerDistillation",
    "span_corruption": "objectives.span_corruption:SpanCorruption",
    "permutation": "objectives.permutation:PermutationLM",
    "both_ways": "contrib.elmo:BidirectionalLM",
    "entities": "contrib.knowledge.ernie:EntityPrediction",
    "reasoning": "contrib.knowledge.kagnet:PathReasoning",
}

BUILT_IN["optimizer"] = {
    "adamw": "training.optimizers:AdamW",
    "muon": "training.optimizers:Muon",
    "lamb": "training.optimizers:Lamb",
    "adafactor": "training.optimizers:Adafactor",
}

BUILT_IN["task"] = {
    "classification": "evaluation.tasks.classification:Classification",
    "regression": "evaluation.tasks.classification:Regression",
    "multiple_choice": "evaluation.tasks.classification:MultipleChoice",
    "relation": "evaluation.tasks.classification:Relation",
    "tagging": "evaluation.tasks.tagging:Tagging",
    "question_answering": "evaluation.tasks.question_answering:QuestionAnswering",
    "retrieval": "evaluation.tasks.retrieval:Retrieval",
    "similarity": "evaluation.tasks.embedding:Similarity",
    "perplexity": "evaluation.tasks.zero_shot:Perplexity",
    "last_word": "evaluation.tasks.zero_shot:LastWord",
    "prompt": "evaluation.tasks.zero_shot:Prompt",
}

BUILT_IN["launcher"] = {
    "ray": "launch.ray:RayLauncher",
    "slurm": "launch.slurm:SlurmLauncher",
    "kubernetes": "launch.kubernetes:KubernetesLauncher",
}

_plugins: dict[tuple[str, str], type] = {}
"""The user's components that this process has loaded, by group and name."""


def names(group: str) -> list[str]:
    return list(BUILT_IN[group] | _entry_points(group))


def find(group: str, name: object) -> Any:
    """Raises ValueError, which a config's validation reports under the key that has the name."""
    if isinstance(name, str) and name in BUILT_IN[group]:
        return pkgutil.resolve_name(f"orchestrator.{BUILT_IN[group][name]}")
    address = _entry_points(group).get(name, name) if isinstance(name, str) else ""
    if ":" not in address and group == "architecture":
        return pkgutil.resolve_name("orchestrator.models.architectures:of_model_type")(name)
    if ":" not in address:
        raise ValueError(f"{name!r:.60} is not known; {did_you_mean(name, names(group))}")
    if os.getcwd() not in sys.path:  # As under `python -m`, but after what is installed.
        sys.path.append(os.getcwd())
    try:
        found = pkgutil.resolve_name(address)
    except Exception as error:  # The user's module may raise anything.
        raise ValueError(f"{address} cannot be imported: {type(error).__name__}: {error}") from None
    if not isinstance(found, type) or getattr(found, "group", None) != group:
        raise ValueError(f"{address} is no {group}: it should be a subclass of the {group} in orchestrator.plugins")
    _plugins[group, str(name)] = found
    return found


def components(group: str) -> dict[str, Any]:
    """All that have a name, and those that this process has loaded by their address."""
    loaded = [name for its_group, name in _plugins if its_group == group]
    return {name: find(group, name) for name in [*names(group), *loaded]}


def code_version(component: type) -> str | None:
    """What stands for a user's code in a fingerprint: its `version` if it states one, or else a hash of its files.

    None for our own components, which the version of their step covers.
    """
    own = [
        base for base in component.__mro__ if hasattr(base, "group") and not base.__module__.startswith("orchestrator.")
    ]
    if not own:
        return None
    if (version := getattr(component, "version", None)) is not None:
        return str(version)
    return xxhash.xxh3_64_hexdigest(b"".join(Path(inspect.getfile(base)).read_bytes() for base in own))


def plugin_paths() -> list[Path]:
    """The packages and modules of the user's components that this process has loaded, for a launcher to ship."""
    packages = {plugin.__module__.partition(".")[0] for plugin in _plugins.values()} - {"orchestrator"}
    modules = (sys.modules[name] for name in sorted(packages))
    return [
        Path(next(iter(module.__path__)) if hasattr(module, "__path__") else inspect.getfile(module))
        for module in modules
    ]


@cache
def _entry_points(group: str) -> dict[str, str]:
    return {point.name: point.value for point in metadata.entry_points(group=f"orchestrator.{group}")}
