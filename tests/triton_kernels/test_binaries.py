"""A model needs few Triton binaries, and the first-use check launches exactly the binaries that serve it."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch

import mxtensor as mx
from mxtensor._backends import examples, first_use, selection
from mxtensor._backends.interface import DESCRIPTIONS, Epilogue, Product
from mxtensor._backends.native import driver, programs
from mxtensor._formats import FORMATS
from mxtensor._ops import casts, product, training
from tests.support.ahead_of_time import CARDS, binary_of, uninterpreted
from tests.support.gpu import no_fallback
from tests.triton_kernels.test_compilation import empty, empty_packed

BF16 = torch.bfloat16
# Outputs, inputs, experts, and whether there is a bias.
LLAMA_3_8B = [(*shape, None, False) for shape in ((4096, 4096), (1024, 4096), (14336, 4096), (4096, 14336))]
GPT_OSS_20B = [
    *((*shape, None, True) for shape in ((4096, 2880), (512, 2880), (2880, 4096))),
    *((*shape, 32, False) for shape in ((5760, 2880), (2880, 2880))),
]
RAGGED = [(50257, 768, None, False), (1000, 1001, None, True), (300, 4095, 5, False), (7169, 2050, 128, False)]
EXPERTS_A_TOKEN = 4
# Batches of single tokens, and of prompts. The native kernel takes fewer rows.
TOKENS = [17, 20, 24, 32, 33, 48, 64, 100, 128, 129, 200, 256, 333, 512, 777, 1000, 1024, 2047, 2048, 3001, 8192]


@dataclass
class Binaries:
    served: set = field(default_factory=set)
    checked: set = field(default_factory=set)
    checks: list = field(default_factory=list)

    @property
    def counts(self):
        return Counter(name.split()[0] for name in self.served)


@contextmanager
def tritons_binaries(card):
    from mxtensor._backends.triton.launch import recording

    binaries = set()
    with recording() as launches:
        yield binaries
    binaries |= {binary_of(launch, card) for launch in launches}


@contextmanager
def native_binaries(card):
    binaries = set()
    with (
        mock.patch.object(programs, "launcher", lambda program, device: lambda *_: binaries.add(str(program))),
        mock.patch.object(driver, "tensor_map", lambda *_: bytes(driver.TENSOR_MAP_BYTES)),
    ):
        yield binaries


def observe(arch, work, *arguments, backend="triton"):
    """What `work` and its checks launch, with meta tensors that pass for a card's."""
    card, found = CARDS[arch], Binaries()
    collect = tritons_binaries if backend == "triton" else native_binaries

    def check(kernel, reference, problem):
        found.checks.append(problem)
        with collect(card) as binaries:
            kernel.run(*first_use._copied(examples.MAKERS[problem.operation](problem), torch.device("meta")))
        found.checked |= binaries

    with (
        mock.patch.dict(DESCRIPTIONS, {torch.device("meta"): card}),
        mock.patch.object(first_use, "find_fault", check),
        mock.patch.object(selection, "_faults", {}),
        mx.use_backends(backend),
        no_fallback(),
        collect(card) as found.served,
    ):
        work(*arguments)
    return found


def run_layers(layers, name, activations, tokens=TOKENS):
    for columns, depth, experts, has_bias in layers:
        weight = empty_packed(name, *[experts] * bool(experts), columns, depth)
        if weight.global_scale is not None:  # A model's is one number, and the check's differs by row.
            weight = weight._replace(global_scale=empty(1).expand(weight.global_scale.shape))
        bias = empty(columns, dtype=BF16) if has_bias else None
        offsets = experts and empty(experts, dtype=torch.int32)
        for count in tokens:
            x = empty(count * (EXPERTS_A_TOKEN if experts else 1), depth, dtype=BF16)
            job = Product(x, weight, Epilogue(BF16, bias), offsets, a_format=FORMATS.get(activations))
            product.run(*product.arguments_of(job))


def assert_checks_are_exact(found):
    assert found.served and found.served == found.checked
    assert max(each.rows * each.depth * max(each.columns, 1) for each in found.checks) <= 256 * 512 * 1536


@pytest.mark.parametrize("arch", ["sm_90", pytest.param("sm_80", marks=pytest.mark.slow)])
@pytest.mark.parametrize("layers, name", [(LLAMA_3_8B, "nvfp4"), (GPT_OSS_20B, "mxfp4")], ids=["llama", "gpt-oss"])
def test_a_model_needs_at_most_12_binaries_and_each_is_checked(arch, layers, name):
    found = uninterpreted(observe, arch, run_layers, layers, name, None)
    assert_checks_are_exact(found)
    assert len(found.served) <= 12, found.counts


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_90", "sm_100", "gfx942"])
@pytest.mark.parametrize("name, activations", [("nvfp4", "nvfp4"), ("mxfp8", "mxfp8"), ("mxfp6_e2m3", None)])
@pytest.mark.parametrize("layers", [LLAMA_3_8B, RAGGED], ids=["llama", "ragged"])
def test_other_work_is_checked_on_its_own_binaries(arch, layers, name, activations):
    tokens = [1, 2, 9, 16, 33, 200, 256, 4096]
    assert_checks_are_exact(uninterpreted(observe, arch, run_layers, layers, name, activations, tokens))


def run_casts(name, is_transposed):
    format = FORMATS[name]
    for rows, length in ((1, 4096), (12, 2880), (100, 4096), (4096, 14336), (5000, 1001)):
        x = empty(length, rows, dtype=BF16).T if is_transposed else empty(rows, length, dtype=BF16)
        global_scale = empty(1, 1).expand(rows, 1) if format.has_global_scale else None
        casts._row_maxima(x)
        data, scale = casts._quantize(x, name, format.default_rule, global_scale, "canonical")
        casts._dequantize(data, scale, global_scale, name, length, BF16)


@pytest.mark.parametrize("name, is_transposed", [("nvfp4", False), ("mxfp8", True)])
def test_casts_are_checked_on_their_own_binaries(name, is_transposed):
    assert_checks_are_exact(uninterpreted(observe, "sm_90", run_casts, name, is_transposed))


@pytest.mark.parametrize(
    "layers, name, activations",
    [
        (GPT_OSS_20B, "mxfp4", None),
        pytest.param(LLAMA_3_8B, "nvfp4", "nvfp4", marks=pytest.mark.slow),
        pytest.param(LLAMA_3_8B, "mxfp8", "mxfp8", marks=pytest.mark.slow),
        pytest.param(GPT_OSS_20B, "mxfp4", "mxfp8", marks=pytest.mark.slow),
    ],
)
def test_native_kernels_are_checked_on_their_own_binaries(layers, name, activations):
    found = observe("sm_90", run_layers, layers, name, activations, [1, 5, 12, 20, 100, 8192], backend="native")
    assert found.served and found.served == found.checked
    assert max(each.rows * each.columns * each.depth for each in found.checks) <= 4096 * 512 * 1536


def run_training_kernels(name):
    format = FORMATS[name]
    sizes = [(4096, 2048, None), (5000, 2880, None), *((tokens, 2880, 8) for tokens in (8192, 4872, 4888, 5001))]
    for tokens, width, groups in sizes:
        offsets = groups and empty(groups, dtype=torch.int32)
        scales = (empty(1, 1).expand(tokens, 1), empty(groups or 1, 1, 1)) if format.has_global_scale else (None, None)
        options = format.default_rule, True, True, False, False, 16
        _, _, *columns = training._dual_cast(empty(tokens, width, dtype=BF16), offsets, *scales, None, name, *options)
        if groups:
            training._outer_product(*[*columns, scales[1]] * 2, offsets, name, name, tokens, 16, BF16)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_trainings_kernels_are_checked_on_their_own_binaries(name):
    assert_checks_are_exact(uninterpreted(observe, "sm_90", run_training_kernels, name))
