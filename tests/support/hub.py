"""Published models for the tests, which have no network. `python -m tests.support.hub` downloads them first."""

import sys

from tests.support.shared import unavailable

_TOKENIZER = ["config.json", "tokenizer*.json", "special_tokens_map.json", "vocab.*", "merges.txt"]
_MODEL = [*_TOKENIZER, "model.safetensors", "generation_config.json", "modules.json", "*sentence_*.json", "1_Pooling/*"]

FILES = {
    "distilbert/distilgpt2": _MODEL,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": _MODEL,
    "distilbert/distilbert-base-cased-distilled-squad": _MODEL,
    "dslim/bert-base-NER": _MODEL,
    "sentence-transformers/all-MiniLM-L6-v2": _MODEL,
    "google-bert/bert-base-cased": _TOKENIZER,
    "FacebookAI/roberta-base": _TOKENIZER,
    "google-bert/bert-base-uncased": _TOKENIZER,
    "google-bert/bert-base-chinese": _TOKENIZER,
    "FacebookAI/xlm-roberta-base": _TOKENIZER,
    "google-t5/t5-small": _TOKENIZER,
}


def hub_model(name):
    """`name`, once it is known to be in the local cache."""
    from huggingface_hub import try_to_load_from_cache

    needed = "model.safetensors" if FILES[name] is _MODEL else "config.json"
    if not isinstance(try_to_load_from_cache(name, needed), str):
        unavailable(f"needs {name}: run `python -m tests.support.hub`")
    return name


def download(name, patterns=_MODEL):
    from huggingface_hub import snapshot_download

    return snapshot_download(name, allow_patterns=patterns)


if __name__ == "__main__":
    for name, patterns in FILES.items():
        try:
            download(name, patterns)
        except Exception as error:  # Without a network, the tests that need no published model can still run.
            print(f"{name} could not be downloaded: {error}", file=sys.stderr)
