"""What every rank imports, imported once by the process that the ranks fork from."""

import gc
import os

os.environ["DS_ACCELERATOR"] = "cpu"
os.environ["OMP_NUM_THREADS"] = "1"

import deepspeed  # noqa: F401
import torch._dynamo  # noqa: F401

import orchestrator.training.rank  # noqa: F401
from orchestrator.models.architectures import ARCHITECTURES
from orchestrator.models.own import class_named

for architecture in ARCHITECTURES.values():
    class_named(architecture.model_class)

gc.freeze()
