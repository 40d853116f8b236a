"""The export's README.md, in the format of a Hugging Face model card."""

from __future__ import annotations

from orchestrator.steps.result import Result

_CHECKS = {
    "logits": "Its token ids and its logits were checked against those of training.",
    "checksums": "Its token ids were checked against those of training. It was too large to load on one worker, so its "
    "tensors were compared by checksum, and its logits were not compared.",
}
_FIGURES = {
    "parameters": "Parameters",
    "steps": "Steps",
    "tokens": "Tokens seen",
    "validation_loss": "Validation loss",
    "unigram_loss": "Unigram loss on the same tokens",
    "bits_per_byte": "Bits per byte",
}


def model_card(train: Result, checked: str) -> str:
    settings, facts = train.manifest["settings"], train.summary
    task = "fill-mask" if settings["objective.kind"] == "mlm" else "text-generation"
    rows = "\n".join(
        f"| {title} | {facts[key]:{',' if isinstance(facts[key], int) else '.3f'}} |"
        for key, title in _FIGURES.items()
        if facts[key] is not None
    )
    return f"""---
library_name: transformers
pipeline_tag: {task}
---

# {settings["model.architecture"]}, size {settings["model.size"]}

Pretrained from scratch with orchestrator. {_CHECKS[checked]}

```python
from transformers import pipeline

model = pipeline("{task}", model="path/to/this/folder")
```

| Training | |
|---|--:|
{rows}
"""
