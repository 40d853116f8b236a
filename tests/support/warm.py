"""What every rank imports, imported once by the process that the ranks fork from."""

import gc
import os

os.environ["DS_ACCELERATOR"] = "cpu"
os.environ["OMP_NUM_THREADS"] = "1"

import deepspeed  # noqa: F401
import torch._dynamo  # noqa: F401
from transformers import BertForMaskedLM, GPT2LMHeadModel, ModernBertForMaskedLM  # noqa: F401

import orchestrator.training.rank  # noqa: F401

gc.freeze()
