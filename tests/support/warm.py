"""What every rank imports, imported once by the process that the ranks fork from."""

import gc
import os

os.environ["OMP_NUM_THREADS"] = "1"

from orchestrator.steps.process import heavy_imports
from tests.support.ranks import ON_GPUS

with heavy_imports():
    if not os.environ.get(ON_GPUS):  # For a GPU, importing it starts CUDA, which no fork survives.
        os.environ["DS_ACCELERATOR"] = "cpu"
        import deepspeed.module_inject.auto_ep_layer
        import deepspeed.runtime.superoffload.superoffload_stage3  # noqa: F401
    import fsspec.implementations.local  # noqa: F401
    import numpy as np
    import tensorboardX  # noqa: F401
    import torch._dynamo  # noqa: F401

    import orchestrator.training.trainer  # noqa: F401
    from orchestrator.data import masking
    from orchestrator.models.architectures import architectures_by_type
    from orchestrator.models.loading import class_named

    for architecture in architectures_by_type().values():
        class_named(architecture.model_class)

    # Loads numba's kernels.
    masking.choose(np.ones((1, 2), bool), np.ones((1, 2), bool), np.zeros(1, np.uint64), 0.5)

    gc.freeze()
