"""What plain transformers and the reference metrics give. None of this uses our readers, framing or metrics."""

import gzip
import json

import torch
import transformers
from seqeval.metrics import f1_score
from torchmetrics.functional.text import squad


def _text(path):
    with gzip.open(path, "rt", encoding="utf-8") as stream:
        return stream.read()


@torch.no_grad()
def entity_f1(name, path, limit=None):
    """The F1, and the tags of each sentence."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForTokenClassification.from_pretrained(name)
    blocks = [
        [line.split() for line in block.splitlines() if "-DOCSTART-" not in line] for block in _text(path).split("\n\n")
    ]
    right, given = [], []
    for rows in [block for block in blocks if block][:limit]:
        encoded = tokenizer([row[0] for row in rows], is_split_into_words=True, truncation=True, return_tensors="pt")
        best, words = model(**encoded).logits[0].argmax(-1).tolist(), encoded.word_ids()
        right.append([row[-1] for row in rows])
        given.append([model.config.id2label[best[words.index(at)]] if at in words else "O" for at in range(len(rows))])
    return f1_score(right, given), given


@torch.no_grad()
def squad_scores(name, path, limit=None, max_length=384, stride=128):
    """Exact match and F1, and the answers."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(name)
    paragraphs = [paragraph for article in json.loads(_text(path))["data"] for paragraph in article["paragraphs"]]
    questions = [(question, one["context"]) for one in paragraphs for question in one["qas"]][:limit]
    options = {"truncation": "only_second", "max_length": max_length, "stride": stride, "padding": True}
    given = []
    for question, context in questions:
        encoded = tokenizer(
            question["question"], context, return_overflowing_tokens=True, return_offsets_mapping=True, **options
        )
        output = model(**{key: torch.tensor(encoded[key]) for key in ("input_ids", "attention_mask")})
        candidates = []
        for window, offsets in enumerate(encoded["offset_mapping"]):
            starts, ends, parts = output.start_logits[window], output.end_logits[window], encoded.sequence_ids(window)
            candidates += [
                (float(starts[start] + ends[end]), context[offsets[start][0] : offsets[end][1]])
                for start in starts.topk(20).indices.tolist()
                for end in ends.topk(20).indices.tolist()
                if parts[start] == parts[end] == 1 and 0 <= end - start < 30
            ]
        given.append(max(candidates)[1])
    return reference_squad([[one["text"] for one in question["answers"]] for question, _ in questions], given), given


def reference_squad(right, given):
    """torchmetrics' port of SQuAD's own script."""
    scores = squad(
        [{"id": str(number), "prediction_text": text} for number, text in enumerate(given)],
        [{"id": str(number), "answers": {"text": texts}} for number, texts in enumerate(right)],
    )
    return {name: float(value) / 100 for name, value in scores.items()}
