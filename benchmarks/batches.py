"""How fast one core makes batches under each combination of settings, beside how fast a `mini` model consumes them.

python -m benchmarks.batches
"""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

import torch

import orchestrator
from orchestrator.data.loader import DataLoader
from orchestrator.store.cache import FileCache
from orchestrator.training.devices import tune_allocator
from orchestrator.training.estimates import planned_objective
from tests.support.shared import SHARED
from tests.support.training import execute

BATCH_SIZE, STEPS = 256, 6
FORMATS = [
    *((name, "none") for name in ("packed", "full_sentences", "doc_sentences")),
    *itertools.product(("segment_pair", "sentence_pair"), ("none", "nsp", "sop")),
]


def load(folder, length, *overrides):
    return orchestrator.load(
        "bert",
        [
            f"store={folder}",
            f"corpus.sources=[{SHARED}/data/corpus/en-wikipedia-1.jsonl.gz]",
            "tokenizer={kind: unigram, vocab_size: 16000, sample_bytes: 4000000}",
            "model.size=mini",
            f"train={{sequence_length: {length}, phases: null}}",
            *overrides,
        ],
    )


def feed_of(config, prepared):
    objective = planned_objective(config, {"tokenizer": prepared.result("tokenizer")})
    return objective, DataLoader(config, objective, prepared.result("tokens"), FileCache(Path(config.store), 1 << 30))


def text_tokens(batch):
    return int(batch["attention_mask"].sum()) if "attention_mask" in batch else batch["input_ids"].size


def making_rate(config, prepared):
    """Tokens without padding, per second of this process's CPU time."""
    loader, length = feed_of(config, prepared)[1], config.train.sequence_length
    loader.micro_batches(0, BATCH_SIZE, length)  # Compiles the kernels and divides the shards, which happens once.
    started = time.process_time()
    steps = [loader.micro_batches(step * BATCH_SIZE * length, BATCH_SIZE, length) for step in range(1, STEPS + 1)]
    return sum(text_tokens(batch) for passes in steps for batch in passes) / (time.process_time() - started)


def consuming_rate(config, prepared, unpads=True):
    """Forward and backward passes alone, on the shortest sequences: a real step is slower still."""
    objective, loader = feed_of(config, prepared)
    learner, initial = objective.spec.learner(), objective.spec.initial_weights(print)
    learner.prepare_for(torch.device("cpu"), recomputes=False, compiles=False)
    for name, weight in learner.named_parameters():
        weight.data = initial(name)
    length, rates = config.train.sequence_length, []
    for step in range(5):
        (batch,) = loader.micro_batches(step * 8 * length, 8, length)
        given = {name: torch.from_numpy(values) for name, values in batch.items() if unpads or name != "present"}
        for _ in range(2):  # The first makes the kernels for its shapes, which recur in a longer run.
            started = time.process_time()
            sum(learner(given).values()).backward()
        rates.append(text_tokens(batch) / (time.process_time() - started))
    return statistics.median(rates)


def main():
    torch.set_num_threads(1)
    tune_allocator(torch.device("cpu"), zero_stage=0)
    with tempfile.TemporaryDirectory() as folder:
        prepared = execute(load(folder, 128), until="tokens")
        consumed = consuming_rate(load(folder, 128, "objective=null"), prepared)
        print(f"A mini BERT consumes {consumed:,.0f} tokens a second on one core.")
        for name in ("doc_sentences", "segment_pair", "sentence_pair"):
            config = load(folder, 128, f"objective={{input_format: {name}, sentence_task: none}}")
            gain = consuming_rate(config, prepared) / consuming_rate(config, prepared, unpads=False)
            print(f"`{name}` without padding in the layers: {gain:.2f} times as fast")
        print("| Input format | Sentence task | Million tokens/s at 128 | At 512 | Times the model, at least |")
        print("|---|---|--:|--:|--:|")
        for input_format, task in FORMATS:
            chosen = f"objective={{input_format: {input_format}, sentence_task: {task}}}"
            slowest = [
                min(
                    making_rate(
                        load(folder, length, chosen, f"objective={{masking: {masking}, unit: {unit}}}"), prepared
                    )
                    for masking, unit in itertools.product(("static", "dynamic"), ("subword", "word", "ngram"))
                )
                for length in (128, 512)
            ]
            rates = " | ".join(f"{rate / 1e6:.1f}" for rate in slowest)
            print(f"| `{input_format}` | `{task}` | {rates} | {min(slowest) / consumed:,.0f} |")
        causal = [
            making_rate(load(folder, n, "objective=null", "model.architecture=gpt2"), prepared) for n in (128, 512)
        ]
        print(f"| next token | | {causal[0] / 1e6:.1f} | {causal[1] / 1e6:.1f} | {min(causal) / consumed:,.0f} |")


if __name__ == "__main__":
    main()
