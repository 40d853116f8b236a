"""What a run has really done, as JSON, from its lock and the manifests in the store. It need not be finished."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from orchestrator import registry
from orchestrator.checkpoints.catalog import MODEL_FILES
from orchestrator.config.corpus import source_kind
from orchestrator.config.schema import Config
from orchestrator.config.validation import unused_settings
from orchestrator.steps.step import STAGES, Result, StoredRun
from orchestrator.store.folder import Folder
from orchestrator.training.metrics import Line, read_metrics

_SHAPE = {
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "width": ("hidden_size", "n_embd", "emb_dim", "dim", "d_model"),
    "heads": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    "embedding_width": ("embedding_size",),
}
_OPTIMISER = (
    *("optimizer", "learning_rate", "schedule", "warmup_share", "weight_decay", "betas", "epsilon", "max_grad_norm"),
    *("batch_size", "sequence_length", "phases", "batch_ramp", "isolate_documents", "continue_from"),
)
_COMPUTE = ("steps", "tokens", "flops", "workers", "device", "zero_stage", "precision", "non_finite_steps")
_LOSSES = ("loss", "validation_loss", "unigram_loss", "bits_per_byte")
_LEAST_GAIN = 0.01


def facts_of(run: StoredRun) -> dict[str, Any]:
    """A part that the run does not have is None, and so is a figure that is not known yet."""
    lock, config = run.lock, run.lock.config
    urls = {name: run.url_of(name) for name in lock.steps}
    named = [name for name in (*STAGES[:-1], "pretrained", "embeddings") if name in urls]
    results = {name: result for name in named if (result := Result.open(urls[name]))}
    done: dict[str, dict[str, Any]] = {name: results[name].summary if name in results else {} for name in named}
    settings = {name: lock.steps[name]["settings"] for name in named}
    latest = results.get("train") or next(reversed(results.values()), None)
    return {
        "stages": {
            name: {"fingerprint": lock.steps[name]["fingerprint"], "finished": name in results}
            for name in named
            if name in STAGES
        },
        "corpus": _corpus(config, settings["corpus"], done["corpus"], done.get("tokens", {}))
        if "corpus" in done
        else None,
        "tokenizer": _tokenizer(settings["tokenizer"], done["tokenizer"]) if "tokenizer" in done else None,
        "model": _model(config, urls, done) if {"train", "pretrained"} & set(done) else None,
        **(_training(config, settings["train"], done["train"], Folder(urls["train"])) if "train" in done else {}),
        "warnings": warnings_of(done.get("train", {})),
        "export": done.get("export") or None,
        "scores": done.get("evaluate") or None,
        "baseline": (config.get("evaluate") or {}).get("baseline"),
        "versions": latest.manifest.get("libraries") if latest else None,
        "recipe": config.get("published"),
        "reasons": config.get("reasons", {}),
        "config": _reproducing(config),
    }


def component_named(group: str, name: str | None) -> Any:
    """None for one that this machine lacks: a run can be reported on from anywhere."""
    try:
        return registry.find(group, name)
    except ValueError:
        return None


def warnings_of(train: Mapping[str, Any]) -> list[str]:
    """What a user must know of a finished training, from its summary, before relying on the model."""
    loss, unigram = train.get("validation_loss"), train.get("unigram_loss")
    if loss is None or unigram is None or loss < (1 - _LEAST_GAIN) * unigram:
        return []
    return [
        f"The model has learnt no context: its validation loss of {loss:.2f} is not clearly below the {unigram:.2f} of "
        "guessing each token by its frequency. It needs more steps, or another learning rate"
    ]


def thinned_metrics(training: Folder, most: int) -> list[Line]:
    """About `most` of the logged steps, with the last and as many of the validations."""
    lines = read_metrics(training)
    validated = [line for line in lines if "validation_loss" in line]
    chosen = [line for part in (lines, validated) for line in part[:: -max(1, len(part) // most)]]
    return sorted({line["step"]: line for line in chosen}.values(), key=lambda line: line["step"])


def _corpus(
    config: Mapping[str, Any], settings: Mapping[str, Any], corpus: Mapping[str, Any], tokens: Mapping[str, Any]
) -> dict[str, Any]:
    sources = []
    for index, source in enumerate(config["corpus"]["sources"]):
        kind, origin = source_kind(source), None
        with suppress(ValueError):  # A user's source need not be installed where the run is looked at.
            origin = registry.find("source", kind).origin(source)
        read = corpus["sources"][index] if index < len(corpus.get("sources", ())) else {}
        shards = [shard for shard in corpus.get("shards", ()) if shard.get("source") == index]
        sizes = {
            key: read.get(f"{key}_out", sum(shard[key] for shard in shards)) if corpus else None
            for key in ("documents", "bytes")
        }
        sizes |= {key: read.get(key) for key in ("documents_in", "bytes_in")}
        sources.append({"name": source["name"], "kind": kind, "origin": origin, "weight": source["weight"], **sizes})
    return {
        "sources": sources,
        **{key: [next(iter(entry)) for entry in settings[f"corpus.{key}"]] for key in ("filters", "dedup")},
        "lines_shuffled": settings["corpus.shuffle_lines"],
        **{key: corpus.get(key) for key in ("languages", "documents_in", "documents_out", "dropped", "profiles")},
        "bytes": corpus.get("bytes_out"),
        **{key: sum(tokens[key].values()) if key in tokens else None for key in ("words", "tokens")},
    }


def _tokenizer(settings: Mapping[str, Any], summary: Mapping[str, Any]) -> dict[str, Any]:
    own = {key.removeprefix("tokenizer."): value for key, value in settings.items() if key != "data_seed"}
    described = {"kind": "pretrained"} if own.get("pretrained") else {"kind": own["kind"], "lowercase": False} | own
    return described | {
        "vocab_size": summary.get("vocabulary", {}).get("size") or own.get("vocab_size"),
        "pretrained": summary.get("pretrained"),
        "languages": summary.get("languages"),
    }


def _model(config: Mapping[str, Any], urls: Mapping[str, str], done: Mapping[str, Any]) -> dict[str, Any]:
    train, origin = done.get("train", {}), done.get("pretrained")
    written = Folder(urls["train"]).read_json(f"{MODEL_FILES}/config.json") if "train" in urls else None
    shape = written or (origin or {}).get("config") or {}
    model, moved = config["model"], done.get("embeddings", {})
    return {
        "architecture": train.get("architecture")
        or (model["architecture"] if origin is None else shape.get("model_type")),
        "size": model["size"] if origin is None else None,
        "pretrained": (origin is not None and {"source": model["pretrained"], "commit": origin.get("commit")}) or None,
        **({"new_vocabulary": {"old_size": moved["old_size"], "shared": moved["shared"]}} if "shared" in moved else {}),
        "parameters": train.get("parameters"),
        **{name: next((shape[key] for key in keys if key in shape), None) for name, keys in _SHAPE.items()},
    }


def _training(
    config: Mapping[str, Any], settings: Mapping[str, Any], train: Mapping[str, Any], folder: Folder
) -> dict[str, Any]:
    kind, lines = train.get("objective") or settings["objective.kind"], read_metrics(folder)
    objective = {
        key.removeprefix("objective."): value for key, value in settings.items() if key.startswith("objective.")
    }
    objective |= {"teacher": config["objective"].get("teacher")}
    if component := component_named("objective", kind):  # The kind may have been open when the lock was written.
        objective = {key: value for key, value in objective.items() if key in component.model_fields and value != {}}
    counts = [0, *(line["tokens"] for line in lines)]
    if lines and config["train"]["continue_from"]:  # Its count of tokens does not start at 0.
        counts[0] = counts[1]
    seconds = sum((counts[at + 1] - counts[at]) / line["tokens_per_second"] for at, line in enumerate(lines))
    reached = {"steps": lines[-1]["step"], "tokens": lines[-1]["tokens"], **lines[-1]} if lines else {}
    return {
        "objective": {"kind": kind} | {key: value for key, value in objective.items() if key != "kind"},
        "optimiser": {key: config["train"][key] for key in _OPTIMISER} | {"seed": config["seed"]},
        "compute": {key: train.get(key, reached.get(key)) for key in _COMPUTE}
        | {"branched_at_step": train.get("branched_at"), "rollbacks": len(train.get("rollbacks", ())) or None}
        | {"seconds": seconds or None},
        "losses": {key: train.get(key, reached.get(key)) for key in _LOSSES},
    }


def _reproducing(config: Mapping[str, Any]) -> dict[str, Any]:
    """Without the defaults, what had no effect, and what only says where this run is kept."""
    try:
        whole = Config.model_validate(config)
    except ValidationError:  # A secret was taken out of it.
        short = dict(config)
    else:
        short = whole.model_dump(mode="json", exclude_defaults=True)
        for section, _, key in (unused.key.partition(".") for unused in unused_settings(whole)):
            short.get(section, {}).pop(key, None)
    return {key: value for key, value in short.items() if key not in ("name", "store", "published", "reasons")}
