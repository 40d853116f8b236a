"""Whether a lower held-out loss carries over to tasks: `python -m benchmarks.transfer`.

`encoder` with 40% of the tokens, beside the `modernbert` recipe at its best rate. Both are fine-tuned alike.
"""

import argparse
import tempfile

from benchmarks.common import print_table
from benchmarks.cost_to_quality import CASES, Bench, exported
from tests.evaluation.helpers import Evaluation, config_for
from tests.support.shared import SHARED

TOKEN_SHARE = 0.4
DATA = SHARED / "data/tasks"
FINE_TUNING = {"epochs": 2, "batch_size": 32}
TASKS = {
    "pos": {
        "kind": "tagging",
        "train": DATA / "ud-en-ewt/en_ewt-ud-train.conllu.gz",
        "test": DATA / "ud-en-ewt/en_ewt-ud-test.conllu.gz",
        "train_limit": 1500,
    },
    "diseases": {
        "kind": "tagging",
        "train": DATA / "ncbi-disease/train.tsv.gz",
        "test": DATA / "ncbi-disease/test.tsv.gz",
        "train_limit": 1500,
    },
    "sst2": {
        "kind": "classification",
        "train": DATA / "sst2/train.tsv.gz",
        "test": DATA / "sst2/dev.tsv.gz",
        "train_limit": 4000,
    },
}


def scores(config, rates, seeds):
    export = exported(config)
    tasks = {name: FINE_TUNING | task | {"learning_rate": rates} for name, task in TASKS.items()}
    details = Evaluation(config_for(config.store, export, tasks, seeds=seeds)).details["model"]["tasks"]
    counted = (details[name]["metrics"][details[name]["counted"][0]] for name in TASKS)
    return [shown(metric["mean"], metric["interval"]) for metric in counted]


def shown(mean, interval):
    return f"{mean:.3f}" + (" ({:.3f} to {:.3f})".format(*interval) if interval else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 3e-3, 1e-2], help="the best on dev counts")
    parser.add_argument("--seeds", type=int, default=3, help="fine-tunings of each model at each rate")
    options, case = parser.parse_args(), CASES["recipe"]
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(folder, case.recipe, case.size, case.language)
        configs = {
            "`encoder`": bench.ours(round(TOKEN_SHARE * case.tokens), seed=0),
            "`modernbert`": bench.peer(case, case.first_rate, mask_rate=None, seed=0),
        }
        rows = (
            [name, f"{config.train.tokens:,}", *scores(config, options.rates, options.seeds)]
            for name, config in configs.items()
        )
        print_table("Scores after fine-tuning, with 95% intervals", ["Recipe", "Tokens", *TASKS], rows)


if __name__ == "__main__":
    main()
