"""The `tokenizer` stage for a pretrained tokenizer."""

from __future__ import annotations

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError
from orchestrator.steps.job import Job
from orchestrator.steps.result import Result
from orchestrator.store.folder import Folder, StoredFile
from orchestrator.store.scratch import downloaded
from orchestrator.tokenization.conversion import ORIGIN
from orchestrator.tokenization.measuring import measure, warnings_of
from orchestrator.tokenization.sampling import draw_sample
from orchestrator.tokenization.special import SPELLINGS, Vocabulary

_OF_THE_MODEL = ("config.json", "generation_config.json", "model.safetensors.index.json", "knowledge.tensors")


def build(job: Job) -> dict[str, Any]:
    pretrained = job.needs[job.step.needs[0].name]
    key = "tokenizer.pretrained" if job.config.tokenizer and job.config.tokenizer.pretrained else "model.pretrained"
    probes = draw_sample(job, size=0).probes if "corpus" in job.needs else []
    summary = job.call("loading and measuring", partial(_adopt, pretrained, key), probes).value
    for warning in warnings_of(summary["languages"]):
        job.progress.note(warning)
    return summary


def _adopt(pretrained: Result, key: str, probes: list[StoredFile], output: Folder) -> dict[str, Any]:
    import transformers

    origin = {name: pretrained.summary.get(name) for name in ("source", "commit")}
    with downloaded(pretrained.files, with_weights=False) as scratch:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(scratch, trust_remote_code=False)
        except Exception as error:  # Each tokenizer class fails in its own way.
            cause = " ".join(str(error).replace(scratch, str(origin["source"])).split())
            raise InputError(f"the tokenizer of {origin['source']} does not load: {cause:.300}", key) from None
        if not getattr(tokenizer, "is_fast", False):
            kind = type(tokenizer).__name__
            raise InputError(f"{origin['source']} has a {kind}, which the tokenizers library cannot run", key)
        # Without files, a model's tokenizer class comes up with its special tokens alone.
        vocabulary = vocabulary_of(tokenizer, key)
        if vocabulary.size <= len(vocabulary.special) + 1:
            raise InputError(f"{origin['source']} has no tokenizer; name one in tokenizer.pretrained", key)
        # transformers builds its pipeline from the class, so the published tokenizer.json may differ or be absent.
        tokenizer.save_pretrained(scratch)
        for path in sorted(Path(scratch).iterdir()):
            if path.is_file() and path.name not in _OF_THE_MODEL:
                output.write(path.name, path.read_bytes())
    output.write_json(ORIGIN, {"format": 1, **origin})
    languages = measure(output.written, vocabulary, probes)
    return {"vocabulary": asdict(vocabulary), "languages": languages, "pretrained": origin}


def vocabulary_of(tokenizer: Any, key: str | None = None) -> Vocabulary:
    """What training needs to know of a transformers tokenizer."""
    numbers = tokenizer.get_vocab()
    size = max(numbers.values()) + 1
    roles = {role: getattr(tokenizer, f"{role}_token_id") for role in SPELLINGS}
    ends = [number for number in (tokenizer.eos_token_id, roles["sep"], roles["unk"]) if number is not None]
    if not ends:
        raise InputError("the tokenizer has no special token that could end a document", key)
    roles = {role: ends[0] if number is None and role != "mask" else number for role, number in roles.items()}
    sentinels = 0
    while numbers.get(f"<extra_id_{sentinels}>") == size - 1 - sentinels:
        sentinels += 1
    added = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    others = {*added, *tokenizer.all_special_ids} - {*roles.values(), *range(size - sentinels, size)}
    return Vocabulary(size, **roles, sentinels=sentinels, others=tuple(sorted(others)))
