"""Seconds and tokens until the held-out loss is as low as that of transformers' Trainer at its best.

    python -m benchmarks.cost_to_quality [--keep FOLDER] [CASE ...]

Both sides have the recipe's tokenizer, packed text and sequence length, one thread, the same precision and the same
evaluation masks. The peer's rate and mask rate are searched with one seed, and its best then runs with the others. Its
median loss is the target. Ours runs to the end of its schedule at budgets that double, and is interpolated in between.
The seconds come from one more run of each side, back to back, so that both meet the same load on the machine.
"""

import argparse
import json
import math
import shutil
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import xxhash

import orchestrator
from benchmarks.common import TIMEOUT, leave_process_group, print_table
from orchestrator.config.loading import choices_of
from orchestrator.launch.trials import FASTEST_TRAINER, for_transformers
from tests.support.jobs import InProcess
from tests.support.ranks import run_on_ranks
from tests.support.training import Workshop, execute

CORPUS = Path(__file__).resolve().parents[2] / "shared/data/corpus"
TEXTS = {
    "en": ["en-wikipedia-1"],
    "nl": ["nl-manifestos", "nl-books", "nl-europarl"],
    "de": ["de-news"],
}
FIRST_BUDGET, TIMED_TOKENS = 250_000, 204_800


@dataclass(frozen=True)
class Case:
    recipe: str
    size: str
    language: str
    peer: str
    """An architecture for Trainer, or `recipe:NAME` for another recipe of ours."""
    tokens: int
    first_rate: float
    first_budget: int = FIRST_BUDGET
    seeds: int = 3
    mask_rates: tuple = (0.3, 0.15, 0.45)

    @property
    def is_recipe(self):
        return self.peer.startswith("recipe:")


CASES = {
    "bert": Case("encoder", "tiny", "en", "bert", 30_000_000, 1e-3, 2_000_000, seeds=1, mask_rates=(0.3,)),
    "modernbert": Case("encoder", "tiny", "en", "modernbert", 2_500_000, 4e-3, 1_000_000),
    "recipe": Case("encoder", "tiny", "en", "recipe:modernbert", 2_500_000, 2e-3, 500_000),
    "gpt2": Case("decoder", "tiny", "en", "gpt2", 1_500_000, 2e-3),
    "german": Case("encoder", "tiny", "de", "modernbert", 2_000_000, 2e-3, seeds=1, mask_rates=(0.3,)),
    "mini": Case("encoder", "mini", "en", "modernbert", 1_000_000, 1e-3, seeds=1, mask_rates=(0.3,)),
}
PEER_BATCH_TOKENS = 2048


def config_text(recipe, size, language):
    sources = [str(CORPUS / f"{name}.jsonl.gz") for name in TEXTS[language]]
    settings = {
        "extends": recipe,
        "corpus": {"sources": sources, "filters": [], "dedup": []},
        "tokenizer": {"sample_bytes": 3_000_000},
        "tokens": {"validation_share": 0.05},
        "model": {"size": size},
        "train": {"tokens": FIRST_BUDGET, "workers": 1, "validation_sequences": 0, "compile": False},
    }
    return json.dumps(settings)


def loader_of(config, stages, reference=False):
    from orchestrator.data.loader import DataLoader
    from orchestrator.store.cache import FileCache
    from orchestrator.training.estimates import planned_objective

    objective = planned_objective(config, stages)
    chosen = objective.reference_objective() if reference else objective
    return DataLoader(config, chosen, stages["tokens"], FileCache(Path(tempfile.gettempdir()), 1 << 30)), objective


def held_out_loss(model, config, stages):
    """In fp32, through transformers' own forward pass. An encoder predicts the same 15% of the words every time."""
    import torch

    (loader, _), total, count = loader_of(config, stages, reference=True), 0.0, 0
    length = config.train.sequence_length
    with torch.no_grad():
        for batch in loader.validation_micro_batches(length, 50_000 // length):
            loss = model.eval()(**for_transformers(batch, config.objective_kind == "clm")).loss
            total, count = total + loss.item() * len(batch["labels"]), count + len(batch["labels"])
    return total / count


def skip_unmasked_logits(bert):
    """The same loss in less time. ModernBERT has a setting for this."""
    from torch.nn.functional import cross_entropy
    from transformers.modeling_outputs import MaskedLMOutput

    def forward(labels, **inputs):
        chosen = labels != -100
        return MaskedLMOutput(loss=cross_entropy(bert.cls(bert.bert(**inputs)[0][chosen]), labels[chosen]))

    bert.forward, bert.accepts_loss_kwargs = forward, False


def train_with_trainer(config, stages):
    """`config` says what to train. Trainer gets batches that were masked before the clock starts."""
    import transformers

    from orchestrator.training import devices

    device = devices.own_device()
    devices.tune_allocator(device, zero_stage=0)
    leave_process_group()
    (loader, objective), train = loader_of(config, stages), config.train
    shape, model_config = (train.batch_size, train.sequence_length), objective.spec.model_config
    batches = [
        for_transformers(*loader.micro_batches(tokens, *shape), config.objective_kind == "clm")
        for tokens in range(0, train.tokens, math.prod(shape))
    ]
    transformers.set_seed(config.seed)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            scratch,
            use_cpu=device.type == "cpu",
            bf16=devices.has_fast_bf16(device),
            max_steps=len(batches),
            learning_rate=train.learning_rate,
            lr_scheduler_type="warmup_stable_decay",
            lr_scheduler_kwargs={"num_decay_steps": round(0.4 * len(batches)), "decay_type": "linear"},
            warmup_steps=0.06,
            weight_decay=0.01,
            adam_beta2=0.98,
            seed=config.seed,
            **FASTEST_TRAINER,
        )
        model = getattr(transformers, model_config.architectures[0])(model_config)
        if model_config.model_type == "bert":
            skip_unmasked_logits(model)
        trainer = transformers.Trainer(model, arguments, data_collator=lambda rows: rows[0], train_dataset=batches)
        trainer.remove_callback(transformers.PrinterCallback)
        started = time.process_time()
        trainer.train()
        seconds = time.process_time() - started
    model = trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    return {"loss": held_out_loss(model.cpu(), config, stages), "seconds": seconds}


def timing_the_loop(file, rank_task):
    """The loop's time has that of making batches, and of writing metrics and checkpoints."""
    from orchestrator.training.loop import TrainingLoop

    def run(loop, untimed=TrainingLoop.run):
        started = time.process_time()
        finished = untimed(loop)
        file.write_text(str(time.process_time() - started))
        return finished

    TrainingLoop.run = run
    rank_task()


def exported(config, **options):
    return execute(config, "export", compute=InProcess(timeout=TIMEOUT, **options)).stages["export"]["url"]


def score_export(url, config, stages):
    from orchestrator.models.loading import load_export

    return held_out_loss(load_export(url), config, stages)


class Bench:
    """One recipe's data. Each result is kept in `folder`, so that a benchmark that was cut off goes on."""

    def __init__(self, folder, recipe, size, language):
        self.folder = Path(folder, f"{recipe}-{size}-{language}")
        self.folder.mkdir(parents=True, exist_ok=True)
        self.workshop = Workshop(self.folder, config_text(recipe, size, language))
        self.stages = {name: self.workshop.prepared.result(name) for name in ("tokenizer", "tokens")}

    def ours(self, tokens, seed, *overrides):
        return self.workshop.config(f"train.tokens={tokens}", f"seed={seed}", *overrides)

    def peer(self, case, rate, mask_rate, seed):
        own, name = self.workshop.prepared.config, case.peer.removeprefix("recipe:")
        rows, length = PEER_BATCH_TOKENS // own.train.sequence_length, own.train.sequence_length
        settings = json.loads(config_text(name, case.size, case.language)) | {"seed": seed}
        settings["tokenizer"] |= {"kind": own.tokenizer.kind, "vocab_size": own.tokenizer.vocab_size}
        settings["train"] |= {"tokens": case.tokens, "learning_rate": rate, "sequence_length": length}
        settings["train"] |= {"batch_size": rows, "micro_batch_size": rows}
        if not case.is_recipe:
            del settings["extends"]
            # In bf16 on a CPU, SDPA's backward pass is the slower one.
            fastest = {"attn_implementation": "eager"} | ({"sparse_prediction": True} if name == "modernbert" else {})
            settings["model"] |= {"architecture": name, "dropout": 0, "config": fastest}
        if mask_rate:  # The peer too learns from what the evaluation asks for.
            settings["objective"] = {"mask_rate": mask_rate, "unit": own.objective.unit}
        store = self.workshop.new_store()
        (store / "peer.yaml").write_text(json.dumps(settings))
        return orchestrator.load(store / "peer.yaml", {"store": store})

    def loss(self, config):
        settings = choices_of(config) | {"seed": config.seed}
        file = self.folder / f"{xxhash.xxh3_64_hexdigest(json.dumps(settings, sort_keys=True).encode())}.json"
        if not file.exists():
            file.write_text(json.dumps(self.train(config) | settings))
        shutil.rmtree(config.store)
        loss = json.loads(file.read_text())["loss"]
        shown = ("model.architecture", "train.tokens", "train.learning_rate", "objective.mask_rate", "seed")
        print("run:", self.folder.name, *map(settings.get, shown), f"{loss:.3f}", file=sys.stderr, flush=True)
        return loss

    def train(self, config):
        """A config that extends no recipe is Trainer's."""
        if not config.is_recipe:
            return run_on_ranks(partial(train_with_trainer, config, self.stages), 1, timeout=TIMEOUT)[0]
        clock = Path(config.store, "seconds")
        export = exported(config, wrap=lambda task: partial(timing_the_loop, clock, task))
        (loss,) = run_on_ranks(partial(score_export, export, config, self.stages), 1)
        return {"loss": loss, "seconds": float(clock.read_text())}


def climb(loss_of, first, neighbours):
    """Goes from `first` to a value that neither of its neighbours beats."""
    best = min([first, *neighbours(first)], key=loss_of)
    return first if best == first else climb(loss_of, best, neighbours)


def best_peer(bench, case):
    def loss_of(rate, mask_rate):
        return bench.loss(bench.peer(case, rate, mask_rate, seed=0))

    mask = case.mask_rates[0] if case.recipe == "encoder" and not case.is_recipe else None
    rate = climb(partial(loss_of, mask_rate=mask), case.first_rate, lambda rate: [rate / 2, rate * 2])
    return rate, mask and min(case.mask_rates, key=partial(loss_of, rate))


def tokens_to_reach(bench, case, target):
    """The loss is taken as linear in log tokens between two budgets. The first budget is only an upper bound."""
    losses = []
    while not losses or losses[-1] > target:
        tokens = case.first_budget << len(losses)
        if tokens > 4 * case.tokens:
            raise SystemExit(f"{case}: the target of {target:.3f} was not reached")
        losses.append(statistics.mean(bench.loss(bench.ours(tokens, seed)) for seed in range(case.seeds)))
    return round(tokens / 2 ** ((target - losses[-1]) / (losses[-2] - losses[-1]))) if len(losses) > 1 else tokens


def measure(folder, case):
    bench = Bench(folder, case.recipe, case.size, case.language)
    rate, mask = best_peer(bench, case)
    losses = [bench.loss(bench.peer(case, rate, mask, seed)) for seed in range(case.seeds)]
    target = statistics.median(losses)  # With the mean, one seed that never learnt would make it easy.
    tokens = tokens_to_reach(bench, case, target)
    batch = f"train.batch_size={bench.ours(tokens, 0).train.batch_size}"
    ours, theirs = (
        bench.train(config)["seconds"] / TIMED_TOKENS
        for config in (
            bench.ours(TIMED_TOKENS, 0, batch),
            bench.peer(replace(case, tokens=TIMED_TOKENS), rate, mask, 0),
        )
    )
    return [
        f"`{case.recipe}` {case.size}, {case.language}",
        f"{case.peer}, {rate:g}" + (f", {mask:.0%}" if mask else ""),
        f"{target:.2f} ({min(losses):.2f} to {max(losses):.2f})",
        f"{case.tokens / 1e6:.1f}M, {case.tokens * theirs:.0f} s",
        f"{tokens / 1e6:.2f}M, {tokens * ours:.0f} s",
        f"{case.tokens / tokens:.1f}×",
        f"{case.tokens * theirs / (tokens * ours):.1f}×",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of {', '.join(CASES)}")
    parser.add_argument("--keep", help="a folder that keeps each run's result")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = [measure(arguments.keep or scratch, CASES[name]) for name in arguments.cases]
    header = ["Ours", "Peer, rate, masks", "Its loss", "Its cost", "Our cost", "Fewer tokens", "Less time"]
    print_table("Cost of reaching the peer's held-out loss, in CPU seconds on one thread", header, rows)


if __name__ == "__main__":
    main()
