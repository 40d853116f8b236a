import pytest
import torch

from orchestrator.training import devices


@pytest.mark.parametrize(
    ("capabilities", "fast"),
    [({"avx2": True}, False), ({"avx512_f": True}, False), ({"avx512_bf16": True}, True), ({"amx_bf16": True}, True)],
)
def test_bf16_counts_as_fast_only_with_instructions_for_it(monkeypatch, capabilities, fast):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert devices.has_fast_bf16(torch.device("cpu")) == fast


def test_torch_knows_the_capabilities_that_we_ask_about():
    known = torch.cpu.get_capabilities()
    if "avx2" not in known:
        pytest.skip("needs an x86 CPU")
    assert {"avx512_bf16", "amx_bf16"} <= set(known)


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H200 NVL", 835),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA L40S", 362),
        ("NVIDIA L40", None),
        ("NVIDIA RTX A4000", None),
        ("NVIDIA RTX A1000", None),
        ("CPU", None),
    ],
)
def test_a_peak_is_the_cards_own_or_unknown(name, teraflops):
    assert devices.peak_flops(name) == (teraflops and teraflops * 1e12)
