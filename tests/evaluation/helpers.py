"""Runs evaluations without Ray, on published models or on tiny ones with random weights."""

import json
from pathlib import Path

import yaml

import orchestrator
from orchestrator.config.evaluate import Task
from orchestrator.evaluation.dataset import read_dataset
from orchestrator.evaluation.steps import files_by_key, find_task_files
from orchestrator.steps.step import Result
from tests.support.shared import shared_data
from tests.support.training import execute


def task_file(name):
    return str(shared_data(f"tasks/{name}"))


def dataset(kind, **keys):
    task = Task.choose(kind, {**json.loads(json.dumps(keys, default=str))})
    return read_dataset(task, "task", files_by_key(find_task_files(task, "task")))


def config_for(folder, model, tasks, store=None, **evaluate):
    settings = {"store": store or Path(folder, "store"), "model": {"pretrained": model}}
    settings = json.loads(json.dumps(settings | {"evaluate": {"tasks": tasks, **evaluate}}, default=str))
    Path(folder, "scored.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    return orchestrator.load(Path(folder, "scored.yaml"))


class Evaluation:
    def __init__(self, config, compute=None):
        self.config = config
        self.outcome = execute(config, until="evaluate", compute=compute)
        self.result = self.outcome.result("evaluate")
        self.scores = json.loads(self.result.files["scores.json"].read())
        self.details = json.loads(self.result.files["details.json"].read())

    def trials(self, task, subject="model"):
        return [Result.open(f"{self.config.store}/{path}") for path in self.details[subject]["tasks"][task]["trials"]]

    def fine_tuned(self, task):
        return f"{self.config.store}/{self.details['model']['tasks'][task]['fine_tuned']}"

    def predictions(self, task, test="test"):
        file = self.result.files_under(f"predictions/{task}/{test}.")[0]
        return [json.loads(line) for line in file.read().splitlines()]


def evaluate(folder, model, tasks, **options):
    return Evaluation(config_for(folder, model, tasks, **options))


def tiny_model(folder, model_type, tokenizer_name, auto_class="AutoModel", **settings):
    """A model of 2 layers × 16 with random weights, saved with a published tokenizer."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    config = transformers.AutoConfig.for_model(model_type)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("pad", "bos", "eos")}
    wanted = {config.attribute_map.get(name, name): value for name, value in (sizes | settings).items()}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **ids, **wanted)
    torch.manual_seed(0)
    getattr(transformers, auto_class).from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
