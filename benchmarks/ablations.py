"""What each choice of the `encoder` and `decoder` recipes gains: the held-out loss with one of them changed.

    python -m benchmarks.ablations [--keep FOLDER] [--tokens N] [--repeats N] [RECIPE ...] [--sizes SIZE ...]

Each language and size is a block with its own seed, so its arms share the order of the examples. The interval
is Student's t over the blocks' differences from the recipe.
"""

import argparse
import itertools
import statistics
import tempfile

from benchmarks.common import print_table
from benchmarks.cost_to_quality import Bench
from orchestrator.evaluation.scores import estimate

LANGUAGES = ["en", "nl"]
COMMON = {
    "AdamW at half the rate": ["train.optimizer=adamw", "train.optimizer_settings=null", "train.learning_rate={half}"],
    "Linear decay": ["train.schedule=linear", "train.decay_share=null"],
    "A batch-size ramp": ["train.batch_ramp={{share: 0.3, start_share: 0.25}}"],
    "Short sequences first": ["train.phases=[{{share: 0.7, length_share: 0.25, batch_size: {rows}}}, {{share: 0.3}}]"],
    "Isolated documents": ["train.isolate_documents=true"],
}
CHANGES = {
    "encoder": {
        **COMMON,
        "Initial weights of 0.02": ["model.config.initializer_range=0.02"],
        "ModernBERT's window of 128": ["model.config.local_attention=128"],
        "An output bias from frequencies": ["model.output_bias=frequencies"],
        "Masking pieces, not words": ["objective.unit=subword"],
    },
    "decoder": {**COMMON, "Initial weights of 0.06": ["model.config.initializer_range=0.06"]},
}


def differences(bench, changes, tokens, seed):
    recipe = bench.ours(tokens, seed)
    values = {"half": recipe.train.learning_rate / 2, "rows": 4 * recipe.train.batch_size}
    loss = bench.loss(recipe)
    return [bench.loss(bench.ours(tokens, seed, *(key.format(**values) for key in keys))) - loss for keys in changes]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recipes", nargs="*", default=list(CHANGES))
    parser.add_argument("--keep", help="a folder that keeps each run's result")
    parser.add_argument("--tokens", type=int, default=250_000)
    parser.add_argument("--repeats", type=int, default=1, help="seeds for each language and size")
    parser.add_argument("--sizes", nargs="+", default=["tiny", "mini"])
    arguments = parser.parse_args()
    blocks = list(itertools.product(arguments.sizes, LANGUAGES))
    for recipe in arguments.recipes:
        with tempfile.TemporaryDirectory() as scratch:
            benches = [Bench(arguments.keep or scratch, recipe, *block) for block in blocks] * arguments.repeats
            changes = CHANGES[recipe]
            found = [differences(bench, changes.values(), arguments.tokens, seed) for seed, bench in enumerate(benches)]
        rows = []
        for name, *values in zip(changes, *found, strict=True):
            by_block = [f"{statistics.mean(values[block :: len(blocks)]):+.2f}" for block in range(len(blocks))]
            rows.append([name, *by_block, "{mean:+.2f} ({low:+.2f} to {high:+.2f})".format(**estimate(values, 0.95))])
        header = ["Change", *(f"{size}, {language}" for size, language in blocks), "Mean (95%)"]
        print_table(f"`{recipe}`: the rise in held-out loss after {arguments.tokens:,} tokens", header, rows)


if __name__ == "__main__":
    main()
