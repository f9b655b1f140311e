"""Holds each backend's gated cast to the cast of what autograd gives, and its row hashes to the reference's."""

from dataclasses import replace

import pytest
import torch

import mxtensor as mx
from mxtensor._backends import first_use, selection
from mxtensor._backends.interface import Device, Problem
from mxtensor._backends.nonlinearity import Activation, Gating, Nonlinearity
from mxtensor._backends.training import Gated, Part
from mxtensor._formats import MXFP8
from mxtensor._ops import training as ops
from tests.support.backends import each_backend, has_casts
from tests.support.numerics import DTYPES, assert_equal, varied
from tests.training.support import ends_of
from tests.training.test_kernels import awkward, on

backend = each_backend(has_casts)
GROUPED_GRADIENT = {"offsets": ends_of([21, 0, 17]), "seeds": torch.tensor([5, 9], dtype=torch.int32), "hadamard": True}


def nonlinearity_of(activation):
    return Nonlinearity(Gating.SEPARATE, int(activation), 1.702, 2.5)


def operands(rows, width, dtype):
    """Gate and up lie in one matrix, as in experts. Some pass the clamp, and none is far out on a tail."""
    gate, up = (3 * varied(rows, 2 * width).sin()).to(dtype).chunk(2, 1)
    return gate, up, varied(rows, width, dtype=dtype)


def by_autograd(nonlinearity, gate, up, grad):
    gate, up = (each.detach().requires_grad_() for each in (gate, up))
    values = nonlinearity(up, gate)
    gradients = torch.autograd.grad(values, (gate, up), grad)
    return dict(zip(Part, (values.detach(), *gradients, torch.cat(gradients, 1)), strict=True))


def gated_cast(backend, gated, format="mxfp8", offsets=None, seeds=None, hadamard=False, axes=(True, True)):
    """It, and the reference's dual cast of the values."""
    choices = format, "rceil", *axes
    with backend.active():
        arguments = *gated[:4], *gated.nonlinearity[1:], offsets, seeds, *choices, hadamard, 16
        actual = ops.gated_cast(*on(backend.device, arguments))
    with mx.use_backends("reference"):
        return actual, ops.dual_cast(gated.values(), offsets, None, None, seeds, *choices, False, hadamard, 16)


def gated_of(part, activation, gate, up, grad):
    return Gated(gate, up, None if part is Part.VALUES else grad, int(part), nonlinearity_of(activation))


@pytest.mark.parametrize("activation", Activation, ids=lambda each: each.name)
def test_the_parts_are_those_of_autograd(activation):
    for dtype in (torch.float32, torch.bfloat16):
        matrices = operands(20, 24, dtype)
        for part, expected in by_autograd(nonlinearity_of(activation), *matrices).items():
            actual = gated_of(part, activation, *matrices).values()
            if activation is Activation.CLAMPED_SWIGLU:  # torch rounds after each of its steps.
                assert (actual - expected).norm() < 2 * torch.finfo(dtype).eps * expected.norm()
            else:
                assert_equal(actual, expected)


@pytest.mark.parametrize("activation", Activation, ids=lambda each: each.name)
def test_a_gated_cast_is_the_cast_of_its_parts(backend, activation):
    """An activation's last bit may differ, and move one code in thousands. Those without one give the same bytes."""
    is_exact = activation in (Activation.NONE, Activation.RELU, Activation.RELU_SQUARED)
    parts = (Part(activation % 4), Part.GRADIENTS)[: 1 + (activation % 4 in (0, 2))] if backend.interpreted else Part
    for part in parts:
        index = activation + part
        gated = gated_of(part, activation, *operands(41, 24 if backend.interpreted else 300, DTYPES[index % 3]))
        options = {"format": "mxfp4", **GROUPED_GRADIENT} if index % 2 else {}
        for ours, theirs in zip(*gated_cast(backend, gated, **options), strict=True):
            assert ours.shape == theirs.shape
            assert (ours.cpu() != theirs).sum() <= (0 if is_exact else 1 + theirs.numel() // 2000)


@pytest.mark.parametrize("activation", [Activation.SILU, Activation.CLAMPED_SWIGLU], ids=lambda each: each.name)
def test_extreme_values_spoil_the_blocks_that_they_would_unfused(backend, activation):
    gate, up, grad = operands(8, 32, torch.float32)
    gate[0, 0], up[1, 1], grad[2, 2], grad[3, 3] = torch.nan, torch.nan, torch.inf, torch.nan
    gate[4, 4], gate[5, 5], gate[6, 6] = 200, -200, torch.inf
    for part in (Part.VALUES, Part.GRADIENTS):
        actual, expected = gated_cast(backend, gated_of(part, activation, gate, up, grad), axes=(True, False))
        assert_equal(actual[1], expected[1])
        assert (expected[1] == 255).any() and (expected[1][4:6] != 255).all()


@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (1, 1)])
def test_few_values_and_any_strides(backend, shape):
    gate, up, grad = operands(*shape, torch.float32) if all(shape) else [torch.ones(shape)] * 3
    gated = gated_of(Part.GRADIENTS, Activation.RELU, gate.T.contiguous().T, up, grad[:1].expand(shape))
    for ours, theirs in zip(*gated_cast(backend, gated, offsets=ends_of(shape[:1])), strict=True):
        assert_equal(ours, theirs)


@pytest.mark.parametrize(
    ("changes", "words"),
    [({1: torch.ones(4, 9)}, "shape"), ({2: None}, "gradient"), ({3: 9}, "Part"), ({9: "nvfp4"}, "use dual_cast")],
)
def test_operands_that_do_not_fit_reach_no_kernel(changes, words):
    arguments = [*[torch.ones(4, 8)] * 3, 3, 1, 0.0, 0.0, None, None, "mxfp8", "rceil", True, True, False, 16]
    with pytest.raises(ValueError, match=words):
        ops.gated_cast(*(changes.get(place, argument) for place, argument in enumerate(arguments)))


def test_the_first_use_check_passes_a_right_kernel_and_fails_a_wrong_one():
    kernels = {kernel.name: kernel for kernel in selection.all_kernels()}
    right, reference = kernels["cpu.gated_cast"], kernels["reference.gated_cast"]

    def other_slope(cast):
        nonlinearity = cast.gated.nonlinearity._replace(slope=1.69)
        return right.run(cast._replace(gated=cast.gated._replace(nonlinearity=nonlinearity)))

    for activation in Activation:
        problem = Problem("gated_cast", Device("cpu"), MXFP8, DTYPES[activation % 3], 64, 96, groups=4)
        problem = replace(problem, options=("GRADIENTS", activation.name))
        assert first_use.find_fault(right, reference, problem) is None
    assert "codes differ" in first_use.find_fault(replace(right, run=other_slope), reference, problem)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_row_hashes_are_the_references_and_see_any_bit(backend, dtype):
    x = awkward(2, 36, 300, dtype=dtype)
    changed = x.clone()
    changed.view(torch.int32 if dtype == torch.float32 else torch.int16)[0, 5, 299] ^= 1
    changed[1, 7, :2] = x[1, 7, :2].flip(0)
    with mx.use_backends("reference"):
        expected = ops.row_hashes(x)
    with backend.active():
        assert_equal(ops.row_hashes(x.to(backend.device).mT), expected)
        assert (ops.row_hashes(changed.to(backend.device)).cpu() != expected).nonzero().tolist() == [[0, 5], [1, 7]]
