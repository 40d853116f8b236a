"""What the training benchmarks share: real tokens to train on, and a table."""

import os
import platform
import re
from itertools import chain
from pathlib import Path

from tests.support.training import Workshop

VOCABULARY = 30_522
LENGTH = 128
TIMEOUT = 24 * 3600

# The model has BERT's 30,522 pieces. The text uses fewer of them, which changes no cost.
CONFIG = f"""
corpus:
  sources: [{{docstrings: [numpy]}}]
  filters: []
  dedup: []
tokenizer: {{vocab_size: 4000, sample_bytes: 500000}}
model:
  dropout: 0.1
  config: {{vocab_size: {VOCABULARY}}}
train:
  sequence_length: {LENGTH}
  precision: fp32
  log_every: 1
  validation_sequences: 0
  max_restarts: 0
checkpoint: {{keep_best: false}}
"""


def workshop_in(folder):
    return Workshop(folder, CONFIG)


def leave_process_group():
    """Or else Trainer would pay for DistributedDataParallel."""
    import torch

    torch.distributed.destroy_process_group()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]


def processor():
    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return match[1] if match else platform.processor()


def print_table(title, header, rows):
    print(f"\n{title} ({processor()})\n")
    for row in chain([header, ["---"] + ["--:"] * (len(header) - 1)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
