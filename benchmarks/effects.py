"""Whether each of these has the effect that it exists for, at a size that a CPU allows.

python -m benchmarks.effects [distillation] [electra] [reformer] [ernie] [kagnet]
"""

import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import orchestrator
from tests.support.jobs import InProcess
from tests.support.shared import SHARED
from tests.support.training import execute

TEXT = f"corpus.sources=[{{path: {SHARED}/data/corpus/en-wikipedia-1.jsonl.gz, max_bytes: 8MB}}]"
TEACHER = "google-bert/bert-base-uncased"


def run(store, recipe, *overrides, until="train"):
    return execute(orchestrator.load(recipe, [f"store={store}", TEXT, "train.precision=fp32", *overrides]), until)


def distillation(store):
    """A student of 2 layers and BERT's width, on 16,000 tokens."""
    common = (
        "model.config.n_layers=2",
        "train={steps: 32, batch_size: 8, micro_batch_size: 8, sequence_length: 64, validation_sequences: 64}",
    )
    arms = {
        "alone": ["objective={kind: mlm, teacher: null}", f"tokenizer.pretrained={TEACHER}"],
        "taught, from random weights": ["objective.start_from_teacher=false"],
        "taught, from the teacher's layers": [],
    }
    for number, (title, overrides) in enumerate(arms.items()):
        summary = run(store, "distilbert", f"name=student-{number}", *common, *overrides).result("train").summary
        loss, unigram = summary["comparable_loss"], summary["comparable_unigram_loss"]
        print(f"Student {title}: held-out loss {loss:.2f} (unigram {unigram:.2f})", flush=True)


def electra(store):
    """Two tiny models of one shape with the same FLOPs, fine-tuned to find names in Dutch."""
    from orchestrator.training.sizing import size_up

    files = f"{SHARED}/data/tasks/conll2002-nl"
    common = (
        f"corpus={{languages: [nl], sources: [{SHARED}/data/corpus/nl-europarl.jsonl.gz]}}",
        "tokenizer={vocab_size: 4000, lowercase: false, strip_accents: false}",
        "model={size: tiny, dropout: 0, config: {initializer_range: 0.05}}",
        "objective={masking: dynamic, sentence_task: none, input_format: packed}",
        "train={batch_size: 32, sequence_length: 32, phases: null, learning_rate: 2e-3, warmup_share: 0.1}",
        f"evaluate.tasks.names={{kind: tagging, train: {files}/ned.train.gz, test: {files}/ned.testa.gz}}",
        "evaluate.tasks.names={train_limit: 2000, limit: 1000, learning_rate: 1e-3, seeds: 3, export: false}",
    )

    def flops(recipe):
        return size_up(orchestrator.load(recipe, [*common, "train.steps=1"]), {})["flops"]

    steps = 800
    arms = [("no pretraining", "bert", 1), ("masked words", "bert", steps)]
    arms.append(("ELECTRA", "electra", round(steps * flops("bert") / flops("electra"))))
    for title, recipe, count in arms:
        outcome = run(store, recipe, *common, f"train.steps={count}", f"name={recipe}-{count}", until="evaluate")
        score = outcome.result("evaluate").summary["model"]["tasks"]["names"]["metrics"]["f1"]
        spent, values = outcome.result("train").summary["flops"], ", ".join(f"{value:.3f}" for value in score["values"])
        print(f"{title}: {count} steps, {spent:.2g} FLOPs, entity F1 {score['mean']:.3f} ({values})", flush=True)


def _with_and_without_facts(store, example, task, metric):
    for title, shuffle in (("true graph", "false"), ("shuffled graph", "true")):
        config = orchestrator.load(example, [f"store={store}", f"knowledge.shuffle={shuffle}", "train.precision=fp32"])
        outcome = execute(config, "evaluate", compute=InProcess(timeout=3600))
        scores = outcome.result("evaluate").summary["model"]["tasks"][task]["metrics"]
        print(f"{example}, {title}: {metric} {scores[metric]['mean']:.3f}", flush=True)


def ernie(store):
    _with_and_without_facts(store, "benchmarks/knowledge/ernie.yaml", "relations", "accuracy")


def kagnet(store):
    _with_and_without_facts(store, "benchmarks/knowledge/kagnet.yaml", "commonsense", "accuracy")


def _pass_memory(architecture, length, attention):
    import torch

    from orchestrator.training.estimates import planned_objective

    torch.set_num_threads(1)
    overrides = [f"model={{architecture: {architecture}, size: mini, dropout: 0}}", f"train.sequence_length={length}"]
    chosen = [f"model.config.attn_implementation={attention}"] if attention else []
    objective = planned_objective(orchestrator.load("reformer", [*overrides, *chosen]), {})
    learner, initial = objective.spec.learner(), objective.spec.initial_weights(print)
    for name, weight in learner.named_parameters():
        weight.data = initial(name)
    ids, before = torch.randint(5, 320, (1, length)), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    learner({"input_ids": ids, "labels": ids[0]})["tokens"].backward()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000


def reformer(store):
    """The memory that one forward and backward pass of 4 layers × 256 adds to a fresh process."""
    context = get_context("forkserver")
    context.set_forkserver_preload(["orchestrator.training.estimates", "transformers.models.gpt2.modeling_gpt2"])
    models = [("reformer", None), ("gpt2", "eager"), ("gpt2", "sdpa")]
    print("| Tokens | Reformer, MB | Full attention | Full attention, fused |\n|--:|--:|--:|--:|")
    for length in (1024, 2048, 4096, 8192):
        with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
            sizes = [pool.submit(_pass_memory, name, length, attention).result() for name, attention in models]
        print(f"| {length:,} | {' | '.join(f'{size:,.0f}' for size in sizes)} |", flush=True)


if __name__ == "__main__":
    for experiment in (distillation, electra, reformer, ernie, kagnet):
        if experiment.__name__ in (sys.argv[1:] or [experiment.__name__]):
            with tempfile.TemporaryDirectory() as folder:
                experiment(folder)
