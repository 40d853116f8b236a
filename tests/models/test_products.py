import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import Conv1D

from orchestrator.models import products
from tests.support.jobs import InProcess

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs torch with oneDNN")


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, given=(), options=None):
        self.names.append(str(function))
        return function(*given, **options or {})


@pytest.mark.parametrize(("is_amd", "rows", "calls"), [(True, 100, 9), (True, 2, 0), (False, 100, 0)])
def test_large_products_take_onednn_on_amd_and_give_the_same_gradients(monkeypatch, is_amd, rows, calls):
    monkeypatch.setattr(products, "_prefers_onednn", lambda: is_amd)
    plain = nn.Sequential(nn.Linear(200, 300), nn.SiLU(inplace=True), Conv1D(250, 300), nn.Linear(250, 180, bias=False))
    products.use_faster_products(ours := copy.deepcopy(plain))
    given, found = torch.randn(rows, 3, 200, requires_grad=True), []
    with Kernels() as kernels:
        for model in (ours, plain):
            output = model(given.transpose(0, 1).contiguous())
            found.append([output, *torch.autograd.grad(output.square().sum(), [given, *model.parameters()])])
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3)
    assert sum("mkldnn" in name for name in kernels.names) == calls


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs torch with MKL")
@pytest.mark.parametrize(
    ("name", "has_avx512", "expected"),
    [("AMD EPYC", True, True), ("AMD EPYC", False, False), ("Intel Xeon", True, False)],
)
def test_onednn_is_taken_only_where_mkl_leaves_avx512_unused(monkeypatch, name, has_avx512, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name, "avx512_f": has_avx512})
    assert products._prefers_onednn.__wrapped__() == expected


def on_unlike_processors(rank_task):
    products._prefers_onednn, products._FEWEST_PRODUCTS = lambda: torch.distributed.get_rank() == 0, 0
    rank_task()


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "stage"), [("bert", 2), ("gpt2", 3)])
def test_zero_sums_the_right_gradients_when_ranks_take_other_kernels(workshop, architecture, stage):
    what = (f"model.architecture={architecture}", "train={steps: 3, batch_size: 3}")
    what += ("objective.sentence_task=nsp",) * (architecture == "bert")
    how = f"train={{workers: 2, zero_stage: {stage}, micro_batch_size: 1}}"
    outcome = workshop.train(*what, how, compute=InProcess(wrap=lambda task: partial(on_unlike_processors, task)))
    assert outcome.column("grad_norm") == pytest.approx(workshop.train(*what).column("grad_norm"), rel=1e-4)
