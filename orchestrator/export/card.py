"""The export's README.md, in the format of a Hugging Face model card."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import yaml

from orchestrator.config.pretrained import is_hub_name
from orchestrator.export.privacy import WITHHELD, for_publishing
from orchestrator.export.tables import Table, tables_of, title_of

CARD = "README.md"

_CHECKS = {
    "logits": "Its token ids and its logits were checked against those of training.",
    "checksums": "Its token ids were checked against those of training. It was too large to load on one worker, so its "
    "tensors were compared by checksum, and its logits were not compared.",
}
_PIPELINES = {"mlm": "fill-mask", "distillation": "fill-mask", "clm": "text-generation"}
_OWN_CLASSES = ("both_ways", "entities", "reasoning")
_LEAST_LANGUAGE_SHARE = 0.01


def model_card(facts: Mapping[str, Any]) -> str:
    facts = for_publishing(facts)
    task, recipe = _PIPELINES.get(facts.get("objective", {}).get("kind"), "feature-extraction"), facts["recipe"]
    origin = "Trained further" if (facts["model"] or {}).get("pretrained") else "Pretrained from scratch"
    following = f" Its config starts from the recipe of {_text(recipe['citation'])}." if recipe else ""
    config = config_text(facts)
    fence = "`" * max([2, *map(len, re.findall("`+", config))]) + "`"
    parts = [
        f"---\n{yaml.safe_dump(_metadata(facts, task), sort_keys=False)}---",
        f"# {_text(title_of(facts))}",
        f"{origin} with orchestrator.{following} {_CHECKS[facts['export']['checked']]}",
        *(f"**Warning:** {_text(warning)}." for warning in facts["warnings"]),
        f"```python\n{_usage(facts, task)}\n```",
        *map(_table, tables_of(facts)),
        "## Config",
        f"With each {WITHHELD} filled in, this repeats the run under `orchestrator run`. Other keys are defaults.",
        f"{fence}yaml\n{config}{fence}",
    ]
    return "\n\n".join(parts) + "\n"


def _usage(facts: Mapping[str, Any], task: str) -> str:
    folder = '"path/to/this/folder"'
    if facts.get("objective", {}).get("kind") in _OWN_CLASSES:
        return f"import orchestrator\n\nmodel = orchestrator.load_model({folder})  # transformers has no class for it."
    if task in _PIPELINES.values():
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


def _table(table: Table) -> str:
    header = table.header or ("", "")
    rows = [map(_text, header), ["---"] * len(header), *(map(_text, row) for row in table.rows)]
    body = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return "\n\n".join(filter(None, [f"## {table.title}", body, _text(table.note)]))


def _text(text: str) -> str:
    """A user's words stay words: no markup, no link and no new cell."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
