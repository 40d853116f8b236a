"""The card of a fine-tuned model: its scores, how it was trained, and how to use it. It holds no text of the task's."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import yaml

from orchestrator.config.section import is_hub_name
from orchestrator.export.model_card import Table, as_code, as_markdown, as_text, class_table, show

_FOLDER = 'folder = "path/to/this/folder"'
_PIPELINE = "from transformers import pipeline\n\n{folder}\nmodel = pipeline({task!r}, model=folder{options})\n{call}"
_CLASSES = """from transformers import AutoModelFor{head}, AutoTokenizer

{folder}
tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelFor{head}.from_pretrained(folder)
{call}"""
_VECTORS = """from sentence_transformers import SentenceTransformer

{folder}
model = SentenceTransformer(folder)
{call}"""
_SEARCH = """queries = model.encode_query(["Where does the river rise?"])
documents = model.encode_document(["The river rises in France.", "Shares fell on Monday."])
result = model.similarity(queries, documents)"""
_COMPARE = """vectors = model.encode(["The river rises in France.", "Its source is in France."])
result = model.similarity(vectors[0], vectors[1])"""
_ANSWER = """inputs = tokenizer("Where does it rise?", "The river rises in France.", return_tensors="pt")
output = model(**inputs)
result = tokenizer.decode(inputs.input_ids[0, output.start_logits.argmax() : output.end_logits.argmax() + 1])"""
_CHOOSE = """options = ["in France.", "on Monday."]
inputs = tokenizer(["The river rises"] * len(options), options, padding=True, return_tensors="pt")
result = options[model(**{{name: rows{axis} for name, rows in inputs.items()}}).logits.argmax()]"""
_WRITE = """inputs = tokenizer({text!r}, return_tensors="pt")
result = tokenizer.decode(model.generate(**inputs)[0], skip_special_tokens=True)"""
_TEXTS = ("The river rises in France.", "Its source is in France.")


def usage(trial: Mapping[str, Any], config: Mapping[str, Any]) -> tuple[str, str] | None:
    """The hub's name for the task, and code that leaves a `result`. None where transformers lacks the model's head."""
    setup, layout = trial["setup"], trial.get("layout", {})
    head, is_choice = re.sub(".*For", "", (config.get("architectures") or [""])[0]), trial["kind"] == "multiple_choice"
    is_pair = len(layout.get("text", ())) == 2

    def with_classes(head: str, call: str) -> str:
        return _CLASSES.format(folder=_FOLDER, head=head, call=call)

    def with_pipeline(task: str, given: Any, options: str = "", how: str = "") -> tuple[str, str]:
        return task, _PIPELINE.format(
            folder=_FOLDER, task=task, options=options, call=f"result = model({given!r}{how})"
        )

    if setup.get("pooling"):
        return "sentence-similarity", _VECTORS.format(folder=_FOLDER, call=_COMPARE if is_pair else _SEARCH)
    if trial.get("checked") == "ids":
        return None
    if head == "ConditionalGeneration":
        named = [f"{name}: {text}" for name, text in zip(setup["columns"], _TEXTS, strict=False)]
        text = " ".join([setup["prefix"], *["choice1: Yes choice2: No"] * is_choice, *named]).strip()
        return "text-generation", with_classes("Seq2SeqLM", _WRITE.format(text=text))
    if head == "QuestionAnswering":
        return "question-answering", with_classes(head, _ANSWER)
    if head == "MultipleChoice" or is_choice:
        return "multiple-choice", with_classes(head, _CHOOSE.format(axis="[None]" * (head == "MultipleChoice")))
    if head == "TokenClassification":
        grouping = ', aggregation_strategy="first"' * ("f1" in next(iter(trial["tests"].values()))["metrics"])
        return with_pipeline("token-classification", _TEXTS[0], grouping)
    given: Any = {"text": _TEXTS[0], "text_pair": _TEXTS[1]} if is_pair else _TEXTS[0]
    if trial["kind"] == "relation":
        is_lone = len(layout.get("mentions", ())) == 1
        given = "[ENT]Ada[ENT] was born in London." if is_lone else "[HD]Ada[HD] was born in[TL] London[TL]."
    return with_pipeline("text-classification", given, how=", truncation=True" + ", top_k=None" * setup["many_labels"])


def task_card(
    trial: Mapping[str, Any],
    config: Mapping[str, Any],
    breakdown: Mapping[str, Any],
    name: str | None = None,
    base: str | None = None,
) -> str:
    """From a trial's summary, the saved config.json and the breakdown. `base` is the model that was fine-tuned."""
    kind, training, how = trial["kind"].rpartition(":")[2], trial["training"], usage(trial, config)
    public = base.partition("@")[0] if base and is_hub_name(base) else None
    title = f"{public or config['model_type']}, fine-tuned for {name or kind}"
    sets = {test or name or "test": entry for test, entry in trial["tests"].items()}
    results = [
        {
            "task": {"type": kind},
            "dataset": {"name": test, "type": test},
            "metrics": [{"type": metric, "value": value} for metric, value in entry["metrics"].items()],
        }
        for test, entry in sets.items()
    ]
    metadata = {
        "library_name": "sentence-transformers" if trial["setup"].get("pooling") else "transformers",
        "pipeline_tag": how and how[0],
        "base_model": public,
        "model-index": [{"name": title, "results": results}],
    }
    scores: list[tuple[str, ...]] = [
        (test, show(entry["examples"]), metric, f"{value:.4f}")
        for test, entry in sets.items()
        for metric, value in entry["metrics"].items()
    ]
    settings = {
        "Training examples": trial["examples"]["train"],
        "Epoch kept": training["best_epoch"],
        "Learning rate": training["learning_rate"],
        "Seed": trial["seed"],
        "Longest input, in tokens": trial["setup"]["max_length"],
    }
    tables = [
        Table("Scores", ("Test set", "Examples", "Metric", "Value"), scores, "These are of this very model."),
        *(
            class_table(found["classes"], f"Classes in {as_text(test or 'the test set')}")
            for test, found in breakdown.items()
        ),
        Table("Training", (), [(setting, show(value)) for setting, value in settings.items()]),
    ]
    parts = [
        f"---\n{yaml.safe_dump({key: value for key, value in metadata.items() if value}, sort_keys=False)}---",
        f"# {as_text(title)}",
        f"A model for the task kind {as_text(kind)}, fine-tuned with orchestrator.",
        as_code("python", f"{how[1]}\nprint(result)\n")
        if how
        else "transformers has no class for its head, so only `orchestrator predict` runs it.",
        *(as_markdown(table) for table in tables if table.rows),
    ]
    return "\n\n".join(parts) + "\n"
