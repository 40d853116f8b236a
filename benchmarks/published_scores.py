"""Published models, scored as they are by us and by plain transformers: `python -m benchmarks.published_scores`."""

import argparse
import tempfile

from benchmarks.common import print_table
from tests.evaluation import plain
from tests.evaluation.helpers import evaluate, task_file
from tests.support.hub import download

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
GPT2 = "openai-community/gpt2"
NER = "dslim/bert-base-NER"
SQUAD = "distilbert/distilbert-base-cased-distilled-squad"


def ours(model, kind, file, limit=None):
    download(model)
    with tempfile.TemporaryDirectory() as folder:
        return evaluate(folder, model, {"task": {"kind": kind, "test": task_file(file), "limit": limit}}).scores["task"]


def rows(limit):
    scores = ours(SST2, "classification", "sst2/dev.tsv.gz")
    yield SST2, "SST-2 dev", "right, of 872", round(872 * scores["accuracy"]), 794
    scores = ours(GPT2, "last_word", "lambada/lambada_test.jsonl.gz", 300)
    yield GPT2, "LAMBADA", "right, of the first 300", round(300 * scores["accuracy"]), 103
    yield GPT2, "LAMBADA", "perplexity per word", f"{scores['word_perplexity']:.2f}", 36.29
    part, file = f"first {limit}" if limit else "all", "conll2002-nl/ned.testa.gz"
    scores, (f1, _) = ours(NER, "tagging", file, limit), plain.entity_f1(NER, task_file(file), limit)
    yield NER, f"ned.testa, {part}", "entity F1", f"{scores['f1']:.4f}", f"{f1:.4f}"
    file = "squad1/dev-xquad.en.json.gz"
    scores = ours(SQUAD, "question_answering", file, limit)
    for metric, value in plain.squad_scores(SQUAD, task_file(file), limit)[0].items():
        yield SQUAD, f"XQuAD English, {part}", metric, f"{scores[metric]:.4f}", f"{value:.4f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", type=int, help="Sentences and questions to score. By default, the whole files.")
    header = ["Model", "Data", "Metric", "orchestrator", "Plain transformers"]
    print_table("Scores with no training", header, rows(parser.parse_args().limit))
