"""Scores from sentence-transformers' own evaluators, on files that are read here without our readers."""

import gzip
import json
from pathlib import Path


def load(model):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(model), device="cpu", local_files_only=True)


def text_in(path):
    data = Path(path).read_bytes()
    return (gzip.decompress(data) if str(path).endswith(".gz") else data).decode("utf-8-sig")


def squad_pairs(path):
    paragraphs = [paragraph for article in json.loads(text_in(path))["data"] for paragraph in article["paragraphs"]]
    return [(entry["question"], paragraph["context"]) for paragraph in paragraphs for entry in paragraph["qas"]]


def retrieval_scores(model, squad):
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    pairs = dict(enumerate(squad_pairs(squad)))
    found = InformationRetrievalEvaluator(
        queries={str(at): question for at, (question, _) in pairs.items()},
        corpus={context: context for _, context in pairs.values()},
        relevant_docs={str(at): {context} for at, (_, context) in pairs.items()},
        write_csv=False,
    )(model)
    names = {"ndcg@10": "ndcg@10", "recall@1": "recall@1", "recall@10": "recall@10", "mrr": "mrr@10"}
    return {ours: found[f"cosine_{theirs}"] for ours, theirs in names.items()}


def similarity_scores(model, stsb, limit=None):
    from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator

    first, second, scores = zip(
        *(line.split("\t")[-3:] for line in text_in(stsb).splitlines()[1:][:limit]), strict=True
    )
    found = EmbeddingSimilarityEvaluator(list(first), list(second), list(map(float, scores)), write_csv=False)(model)
    return {name: found[f"{name}_cosine"] for name in ("pearson", "spearman")}
