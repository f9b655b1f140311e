"""A kernel that accepts a card compiles for it, and one that this Triton cannot compile says so."""

from dataclasses import replace

import pytest
import torch

from mxtensor._backends import examples, first_use, selection
from mxtensor._backends.interface import Device, Problem
from mxtensor._backends.triton import support
from mxtensor._backends.triton.support import triton_version
from mxtensor._formats import FP8, FP8_BLOCK, MXFP4, MXFP8, NVFP4
from tests.support.ahead_of_time import OTHER_CARDS, compiled
from tests.triton_kernels.harness import BY_NAME

BF16 = torch.bfloat16
BASE = Problem("product", Device("cpu"), NVFP4, BF16, 4096, 4096, rule="even", columns=4096, out_dtype=BF16)
WORK = {
    "triton.quantize": [{}, {"format": MXFP4, "across": True}, {"format": MXFP8}],
    "triton.search": [{"rule": "search", "format": MXFP4}],
    "triton.dequantize": [{}],
    "triton.row_maxima": [{}],
    "triton.product": [{"rows": 16, "format": MXFP8}, {"rows": 64}, {"format": MXFP4, "groups": 8}, {"across": True}],
    "triton.scaled_product": [{"a_format": NVFP4, "groups": 4}, {"format": MXFP8, "a_format": MXFP8}],
    "triton.panel_product": [{}],
    "triton.dual_cast": [{"format": MXFP8, "rule": "rceil"}],
    "triton.gated_cast": [
        {"format": MXFP8, "rule": "rceil", "options": ("VALUES", "GELU")},
        {"format": MXFP8, "rule": "rceil", "groups": 4, "options": ("GRADIENTS", "SILU")},
    ],
    "triton.row_hashes": [{}],
    "triton.outer_product": [{"format": MXFP8, "a_format": MXFP8, "groups": 4, "rule": None}],
    "triton.fp8_quantize": [{"format": FP8_BLOCK}],
    "triton.fp8_dequantize": [{"format": FP8}],
    "triton.fp8_product": [{"format": FP8, "rows": 1}, {"format": FP8_BLOCK, "a_format": FP8_BLOCK}],
    "triton.fp8_rows_product": [{"a_format": FP8, "rows": 64}],
}


def triton_kernels():
    return {kernel.name: kernel for kernel in selection.all_kernels() if kernel.backend == "triton"}


def run_as_its_check_would(name, problem):
    kernel = triton_kernels()[name]
    first, *others = examples.MAKERS[problem.operation](first_use.shrunk(kernel, problem))
    if problem.operation == "product":
        first = first._replace(settings=kernel.settings(problem))
    kernel.run(*first_use._copied((first, *others), torch.device("meta")))


def test_every_kernel_has_work():
    assert WORK.keys() == triton_kernels().keys()


def is_promised(arch, name):
    version = triton_version() or ()
    if (arch == "sm_110" and version < (3, 7)) or (arch == "gfx1030" and version >= (3, 9)):
        return False
    return name != "triton.scaled_product" or arch in ("sm_103", "sm_110") or (arch == "sm_121" and version >= (3, 8))


@pytest.mark.skipif(triton_version() is None, reason="Triton is not installed")
@pytest.mark.parametrize("arch", OTHER_CARDS)
def test_each_card_is_served_as_promised(arch):
    for name, kernel in triton_kernels().items():
        for changes in WORK[name]:
            reason = kernel.declines(replace(BASE, operation=kernel.operation, device=OTHER_CARDS[arch], **changes))
            assert (reason is None) == is_promised(arch, name), (name, reason)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arch, name", [(arch, name) for arch in OTHER_CARDS for name in WORK if is_promised(arch, name)]
)
def test_what_is_accepted_compiles_and_fits(arch, name):
    kernel, card = triton_kernels()[name], OTHER_CARDS[arch]
    problems = [replace(BASE, operation=kernel.operation, device=card, **changes) for changes in WORK[name]]
    for problem in problems:
        binaries = compiled(arch, run_as_its_check_would, name, problem)
        assert binaries and all(each.shared_memory <= card.shared_memory for each in binaries)
        assert name != "triton.scaled_product" or any(each.has("block_scale") for each in binaries)


@pytest.mark.parametrize(
    "name, arch, refused, accepted",
    [
        ("triton.product", "sm_110", (3, 6), (3, 7)),
        ("triton.scaled_product", "sm_110", (3, 6), (3, 7)),
        ("triton.scaled_product", "sm_121", (3, 7), (3, 8)),
        ("triton.product", "gfx1030", (3, 9), (3, 8)),
    ],
)
def test_a_triton_that_cannot_compile_for_a_card_is_named(name, arch, refused, accepted, monkeypatch):
    problem = replace(BASE, device=OTHER_CARDS[arch], a_format=NVFP4)
    monkeypatch.setattr(support, "triton_version", lambda: refused)
    assert "Triton" in BY_NAME[name].declines(problem) and arch in BY_NAME[name].declines(problem)
    monkeypatch.setattr(support, "triton_version", lambda: accepted)
    assert BY_NAME[name].declines(problem) is None


@pytest.mark.parametrize("arch", ["gfx906", "gfx1010"])
def test_older_amd_cards_are_declined(arch, monkeypatch):
    monkeypatch.setattr(support, "triton_version", lambda: (3, 8))
    assert arch in BY_NAME["triton.product"].declines(replace(BASE, device=Device("cuda", 0, arch, 60, 65536)))
