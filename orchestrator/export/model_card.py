"""A run's facts as tables and as a Hugging Face model card, which holds nothing private."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import yaml

from orchestrator import registry
from orchestrator.config.reference import json_schema
from orchestrator.config.section import is_hub_name
from orchestrator.corpus.card import as_text
from orchestrator.export.run_facts import component_named
from orchestrator.store.filesystem import is_local

WITHHELD = "(withheld)"
_MODELS = ("pretrained", "teacher", "baseline", "augment_with")
_PUBLIC = ("name", "languages", "commoncrawl")


def for_publishing(facts: Mapping[str, Any]) -> dict[str, Any]:
    public = _without_places(dict(facts))
    for index, source in enumerate((public["corpus"] or {}).get("sources", ())):
        source["name"] = source["name"] or f"source-{index}"
        source["origin"] = source["origin"] if source["kind"] == "commoncrawl" else None
    for profile in ((public["corpus"] or {}).get("profiles") or {}).values():
        profile["stop_words"] = WITHHELD  # In a small corpus they may be names.
    config = _without_text(public["config"], "")
    if shape := public["config"].get("model", {}).get("config"):
        config["model"]["config"] = shape
    return public | {"config": config}


def _without_places(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_places(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_without_places(inner) for inner in value]
    return WITHHELD if isinstance(value, str) and (value.startswith("/") or not is_local(value)) else value


def _without_text(value: Any, key: str) -> Any:
    """Only text that is known to be public stays, so a setting that is added later leaks nothing."""
    if isinstance(value, dict):
        return {name: _without_text(inner, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [_without_text(inner, key) for inner in value]
    if not isinstance(value, str) or key in _PUBLIC or value in _choices() or (key in _MODELS and is_hub_name(value)):
        return value
    return WITHHELD


@cache
def _choices() -> frozenset[Any]:
    """The values that the config's own schema offers, such as `unigram`."""

    def offered(schema: Any) -> Iterator[Any]:
        if isinstance(schema, dict):
            yield from schema.get("enum", [schema["const"]] if "const" in schema else ())
        for inner in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
            yield from offered(inner)

    return frozenset(offered(json_schema())).union(*registry.BUILT_IN.values())


_TITLES = {
    "dedup": "Deduplication",
    "documents_in": "Documents read",
    "documents_out": "Documents kept",
    "flops": "FLOPs",
    "loss": "Training loss",
    "non_finite_steps": "Skipped steps",
    "optimizer": "Optimiser",
    "pretrained": "Taken from",
    "seconds": "Seconds of training",
    "unigram_loss": "Unigram loss on the same tokens",
    "vocab_size": "Vocabulary size",
    "zero_stage": "ZeRO stage",
}
_SHOWN_APART = ("sources", "dropped", "languages", "profiles")


class Table(NamedTuple):
    title: str
    header: tuple[str, ...]
    """Empty for a table of names and values."""
    rows: list[tuple[str, ...]]
    note: str = ""


def show(value: Any) -> str:
    match value:
        case None:
            return "–"
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
        case list():
            return ", ".join(map(show, value)) or "none"
        case dict():
            return ", ".join(f"{key} {show(inner)}" for key, inner in value.items() if inner is not None)
    return str(value)


def tables_of(facts: Mapping[str, Any]) -> list[Table]:
    return [table for table in _tables(facts) if table.rows]


def _tables(facts: Mapping[str, Any]) -> Iterator[Table]:
    yield _scores(facts)
    for part in ("losses", "model", "objective", "optimiser", "compute", "tokenizer", "corpus"):
        rows: list[tuple[str, ...]] = [
            (_TITLES.get(key, key.replace("_", " ").capitalize()), show(value))
            for key, value in (facts.get(part) or {}).items()
            if value is not None and key not in _SHOWN_APART and (value != [] or part == "corpus")
        ]
        yield Table(part.capitalize(), (), rows)
    corpus, measured = facts["corpus"] or {}, (facts["tokenizer"] or {}).get("languages") or {}
    yield Table(
        "Sources",
        ("Source", "Documents read", "Kept", "Bytes read", "Kept", "Weight"),
        [
            (
                _source(source),
                *(show(source[key]) for key in ("documents_in", "documents", "bytes_in", "bytes", "weight")),
            )
            for source in corpus.get("sources", ())
        ],
    )
    yield Table(
        "Languages",
        ("Language", "Documents", "Pieces per word", "Unknown pieces"),
        [(name, show(count), *_fit(measured.get(name))) for name, count in (corpus.get("languages") or {}).items()],
    )
    yield profile_table(corpus.get("profiles") or {})
    yield Table("Reasons", ("Setting", "Why"), list(facts["reasons"].items()))
    yield Table("Versions", (), [(name, show(version)) for name, version in (facts["versions"] or {}).items()])


def profile_table(profiles: Mapping[str, Any]) -> Table:
    keys = ("reference", "documents", "thresholds", "stop_words")
    header = ("Language", "Derived from", "Documents", "Thresholds other than the published", "Stop words")
    return Table(
        "Language profiles", header, [(tag, *(show(one[key]) for key in keys)) for tag, one in profiles.items()]
    )


def _source(source: Mapping[str, Any]) -> str:
    origin = source["kind"] if source["origin"] in (True, None) else f"{source['kind']} {show(source['origin'])}"
    return f"{source['name']}: {origin}" if source["name"] else origin


def _fit(figures: Mapping[str, float] | None) -> tuple[str, str]:
    return (f"{figures['pieces_per_word']:.2f}", f"{figures['unknown_rate']:.2%}") if figures else ("–", "–")


def _scores(facts: Mapping[str, Any]) -> Table:
    scores = facts["scores"] or {"model": {"tasks": {}}, "baseline": None}
    baseline, rows = scores["baseline"], list[tuple[str, ...]]()
    for task, entry in scores["model"]["tasks"].items():
        for metric, ours in entry["metrics"].items():
            theirs = baseline and baseline["tasks"][task]["metrics"].get(metric)
            ends = theirs and _ends(scores["difference"]["tasks"][task].get("intervals", {}).get(metric))
            beside = (_score(theirs), f"{ours['mean'] - theirs['mean']:+.3f}{ends}") if theirs else ("–", "–")
            rows.append((task, metric, _score(ours), *(beside if baseline else ())))
    notes = [f"{remark}." for remark in against_bm25(scores)]
    tried = ((task, entry.get("learning_rates")) for task, entry in scores["model"]["tasks"].items())
    notes += [f"{task}: {describe_rates(rates)}." for task, rates in tried if rates]
    if not baseline:
        return Table("Scores", ("Task", "Metric", "This model"), rows, " ".join(notes))
    header = ("Task", "Metric", "This model", "Baseline", "Difference")
    return Table("Scores", header, rows, " ".join([f"The baseline is {facts['baseline']}.", _BOOTSTRAP, *notes]))


def describe_rates(rates: Sequence[Mapping[str, Any]]) -> str:
    scores = (
        f"{one['rate']:g} " + ("diverged" if one["dev_score"] is None else f"{one['dev_score']:.4f}") for one in rates
    )
    return f"the scores are those of the learning rate that is best on dev ({', '.join(scores)})"


def against_bm25(details: Mapping[str, Any]) -> Iterator[str]:
    for task, entry in details["model"]["tasks"].items():
        for name in (name for name in entry["counted"] if name in entry.get("against_bm25", {})):
            change = entry["metrics"][name]["mean"] - entry["metrics"][f"bm25_{name}"]["mean"]
            yield f"{task}: {name} differs from BM25's by {change:+.3f}{_ends(entry['against_bm25'][name])}"


_BOOTSTRAP = "A difference has its 95% interval from a paired bootstrap over the test examples."


def _ends(interval: list[float] | None) -> str:
    return f" ({interval[0]:+.3f} to {interval[1]:+.3f})" if interval else ""


def class_table(classes: Sequence[Mapping[str, Any]], title: str = "") -> Table:
    rows: list[tuple[str, ...]] = [
        (one["class"], *(f"{one[rate]:.3f}" for rate in ("precision", "recall", "f1")), show(one["support"]))
        for one in classes
    ]
    return Table(title, ("Class", "Precision", "Recall", "F1", "In the test set"), rows)


def _score(score: Mapping[str, Any]) -> str:
    margin = f" ± {score['interval'][1] - score['mean']:.3f}" if score["interval"] else ""
    return f"{score['mean']:.3f}{margin}"


def title_of(facts: Mapping[str, Any]) -> str:
    model = facts["model"]
    if not model:
        return "A corpus"
    if model["pretrained"]:
        name = model["pretrained"]["source"]
        name = name if is_hub_name(name) else f"A pretrained {model['architecture'] or 'model'}"
        if model.get("new_vocabulary"):
            return f"{name}, moved to a new vocabulary"
        return f"{name}{', trained further' if 'train' in facts['stages'] else ''}"
    return f"{model['architecture']}, size {model['size']}"


CARD = "README.md"

_CHECKS = {
    "logits": "Its token ids and its logits were checked against those of training.",
    "checksums": "Its token ids were checked against those of training. It was too large to load on one worker, so its "
    "tensors were compared by checksum, and its logits were not compared.",
}
_LEAST_LANGUAGE_SHARE = 0.01


def model_card(facts: Mapping[str, Any]) -> str:
    objective = component_named("objective", facts.get("objective", {}).get("kind"))
    architecture = component_named("architecture", (facts["model"] or {}).get("architecture"))
    has_own_class = any(component and component.modeling for component in (objective, architecture))
    facts = for_publishing(facts)
    task, recipe = (objective and objective.pipeline) or "feature-extraction", facts["recipe"]
    origin = "Trained further" if (facts["model"] or {}).get("pretrained") else "Pretrained from scratch"
    following = f" Its config starts from the recipe of {as_text(recipe['citation'])}." if recipe else ""
    parts = [
        f"---\n{yaml.safe_dump(_metadata(facts, task), sort_keys=False)}---",
        f"# {as_text(title_of(facts))}",
        f"{origin} with orchestrator.{following} {_CHECKS[facts['export']['checked']]}",
        *(f"**Warning:** {as_text(warning)}." for warning in facts["warnings"]),
        f"```python\n{_usage(task, has_own_class)}\n```",
        *map(as_markdown, tables_of(facts)),
        "## Config",
        f"With each {WITHHELD} filled in, this repeats the run under `orchestrator run`. Other keys are defaults.",
        as_code("yaml", config_text(facts)),
    ]
    return "\n\n".join(parts) + "\n"


def _usage(task: str, has_own_class: bool) -> str:
    folder = '"path/to/this/folder"'
    if has_own_class:
        return f"import orchestrator\n\nmodel = orchestrator.load_model({folder})  # transformers has no class for it."
    if task != "feature-extraction":
        return f'from transformers import pipeline\n\nmodel = pipeline("{task}", model={folder})'
    return f"from transformers import AutoModel\n\nmodel = AutoModel.from_pretrained({folder})"


def config_text(facts: Mapping[str, Any]) -> str:
    return yaml.dump(facts["config"], Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None)


class _Dumper(yaml.SafeDumper):
    """Also quotes text such as `1e5`, which is a number in the YAML 1.2 of our configs."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+.\d][\d_.]*[eE][-+]?\d+$"), None)


def _metadata(facts: Mapping[str, Any], task: str) -> dict[str, Any]:
    metadata: dict[str, Any] = {"library_name": "transformers", "pipeline_tag": task}
    counts = (facts["corpus"] or {}).get("languages") or {}
    common = [name for name, count in counts.items() if count >= _LEAST_LANGUAGE_SHARE * sum(counts.values())]
    if languages := [name for name in common if re.fullmatch("[a-z]{2,3}", name) and name != "und"]:
        metadata["language"] = languages
    if (origin := (facts["model"] or {}).get("pretrained")) and is_hub_name(origin["source"]):
        metadata["base_model"] = origin["source"].partition("@")[0]
    if facts["scores"]:
        results = [
            {
                "task": {"type": entry["kind"]},
                "dataset": {"name": name, "type": name},
                "metrics": [{"type": metric, "value": score["mean"]} for metric, score in entry["metrics"].items()],
            }
            for name, entry in facts["scores"]["model"]["tasks"].items()
            if "kind" in entry and entry["metrics"]
        ]
        metadata["model-index"] = [{"name": title_of(facts), "results": results}]
    return metadata


def as_code(language: str, code: str) -> str:
    fence = "`" * max([2, *map(len, re.findall("`+", code))]) + "`"
    return f"{fence}{language}\n{code}{fence}"


def as_markdown(table: Table) -> str:
    header = table.header or ("", "")
    rows = [map(as_text, header), ["---"] * len(header), *(map(as_text, row) for row in table.rows)]
    body = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return "\n\n".join(filter(None, [f"## {table.title}", body, as_text(table.note)]))
