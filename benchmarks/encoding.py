"""How fast the `tokens` stage encodes, beside the `tokenizers` library alone. Times are CPU seconds on one thread.

    python -m benchmarks.encoding

Ours is the whole of a worker's task, with words and sentences marked, on its first and second shard of 16 MB. The
library gets the same text in batches, and is asked only for ids, which is its fastest way.
"""

import os
import tempfile
import time

os.environ["TOKENIZERS_PARALLELISM"] = "false"

import pyarrow as pa
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from orchestrator.corpus.document import parquet_bytes
from orchestrator.data.shards import Encoder, _Task
from orchestrator.store.folder import Folder
from orchestrator.tokenization.encoder import Marker
from orchestrator.tokenization.text import Vocabulary
from tests.corpus.junk import articles


def speed(texts, function, *arguments):
    began = time.process_time()
    function(*arguments)
    return len("".join(texts).encode()) / 1e6 / (time.process_time() - began)


def main():
    texts = articles("en-wikipedia-1")
    for kind, name in {"WordPiece": "google-bert/bert-base-cased", "Byte-level BPE": "openai-community/gpt2"}.items():
        library = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
        special = max(library.get_added_tokens_decoder())
        vocabulary = Vocabulary(library.get_vocab_size(), *[special] * 5)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Folder(scratch)
            files = {"tokenizer.json": folder.write("tokenizer.json", library.to_str().encode())}
            encoder = Encoder(Marker(files, vocabulary, "icu"), 0.01, 0)
            ours = []
            for part in (texts[-1:], texts[:950], texts[950:1900]):  # The first loads the tokenizer and the kernels.
                shard = folder.write("shard", parquet_bytes(pa.table({"text": part, "language": ["en"] * len(part)})))
                ours.append(speed(part, encoder, _Task(0, shard, 0, False), folder))
        theirs = speed(texts[:1900:16], library.encode_batch_fast, texts[:1900:16])
        print(f"{kind}, MB/s: ours {ours[1]:.1f} and then {ours[2]:.1f}, tokenizers {theirs:.1f}", flush=True)


if __name__ == "__main__":
    main()
