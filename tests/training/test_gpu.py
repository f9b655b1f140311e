"""What can be checked of training's GPU routes without a GPU."""

from dataclasses import replace

import pytest
import torch

import mxtensor as mx
from mxtensor._backends import first_use
from mxtensor._backends.interface import Device, Problem
from mxtensor._backends.nonlinearity import Activation, Gating, Nonlinearity
from mxtensor._backends.selection import all_kernels, explain_problem
from mxtensor._backends.training import DualCast, Gated, OuterProduct, Part
from mxtensor._backends.triton.support import triton_version
from mxtensor._formats import FORMATS, MXFP8
from mxtensor._layouts import Packed
from mxtensor.training import grouped_mm
from tests.support import interpreter
from tests.support.ahead_of_time import CARDS, compiled
from tests.support.numerics import relative_error, varied
from tests.support.vendor_stand_in import standing_in
from tests.training.support import ends_of, leaf, step

needs_triton = pytest.mark.skipif(triton_version() is None, reason="Triton is not installed")
needs_interpreter = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton is not being interpreted")
OTHER_CARDS = [pytest.param(arch, marks=pytest.mark.slow) for arch in CARDS if arch != "sm_90"]


def step_casts(name, offsets, tokens=512):
    """The casts of a step: of the tokens, the weights and the gradient."""
    format, four_bit = FORMATS[name], name == "nvfp4"

    def cast(x, offsets, **options):
        scales = [torch.ones(*x.shape[:-1], 1), torch.ones(4, 1, 1)] if four_bit else [None, None]
        plain = DualCast(x, offsets, *scales, None, format, "rceil", True, True, False, False, 16)
        plain = plain._replace(align=format.block) if offsets is None else plain
        return plain._replace(**options) if four_bit else plain

    x, seeds = varied(tokens, 256, dtype=torch.bfloat16), torch.ones(2, dtype=torch.int32)
    weights = varied(4, 256, 256, dtype=torch.bfloat16)
    return (
        cast(x, offsets, hadamard=True),
        cast(weights, None, square=True),
        cast(x, offsets, hadamard=True, seeds=seeds),
    )


def launch_step(name):
    from mxtensor._backends.triton import dual_cast, outer_product

    offsets = ends_of([128] * 4)
    for cast in step_casts(name, offsets):
        parts = dual_cast.dual_cast(cast)
    columns = Packed(*parts[2:], cast.column_global, cast.format, 512)
    outer_product.outer_product(OuterProduct(columns, columns, offsets, 16, torch.bfloat16))


@pytest.mark.parametrize("format", ["mxfp8", pytest.param("nvfp4", marks=pytest.mark.slow)])
@pytest.mark.parametrize("arch", ["sm_90", *OTHER_CARDS])
def test_a_step_compiles_without_spills(arch, format):
    *others, product = compiled(arch, launch_step, format)
    assert [kernel.name for kernel in others] == ["dual_cast_kernel"] * 3 + ["expand_kernel"] * 2
    for kernel in others:
        # Groups of FP4 codes start at multiples of eight bytes.
        kernel.check(wide_loads=format == "mxfp8" or kernel.name == "dual_cast_kernel")
    product.check({"sm_90": "wgmma", "sm_100": r"tcgen05\.mma"}.get(arch, r"mma\.sync|v_mfma"))


def launch_ones():
    from mxtensor._backends.triton import dual_cast, outer_product

    for offsets in (None, ends_of([1])):
        scales, seeds = (torch.ones(1, 1), torch.ones(1, 1, 1)), torch.ones(2, dtype=torch.int32)
        cast = DualCast(
            torch.ones(1, 1), offsets, *scales, seeds, FORMATS["nvfp4"], "even", True, True, False, True, 16
        )
        parts = dual_cast.dual_cast(cast)
    columns = Packed(*parts[2:], cast.column_global, cast.format, 1)
    outer_product.outer_product(OuterProduct(columns, columns, offsets, 16, torch.float32))


@pytest.mark.slow
def test_sizes_of_one_compile_though_triton_makes_them_constants():
    assert len(compiled("sm_90", launch_ones)) == 5


@needs_triton
@needs_interpreter
@pytest.mark.parametrize("ends", [[90, 10, 90, 10], [-5, 2**31 - 1, 3, 70]])
def test_triton_stays_inside_its_tensors_whatever_the_offsets(ends, monkeypatch):
    from mxtensor._backends.triton import dual_cast, outer_product

    interpreter.speed_up()
    cast = step_casts("mxfp8", torch.tensor(ends, dtype=torch.int32), tokens=90)[0]
    rooms = [torch.full((len(part) + 2, part.shape[1] + 256), 7, dtype=torch.uint8) for part in cast.empty_outputs()]
    monkeypatch.setattr(DualCast, "empty_outputs", lambda cast: tuple(room[1:-1, 128:-128] for room in rooms))
    parts = dual_cast.dual_cast(cast)
    columns = Packed(*parts[2:], None, MXFP8, 90)
    outer_product.outer_product(OuterProduct(columns, columns, cast.offsets, 16, torch.float32))
    for part, room in zip(parts, rooms, strict=True):
        assert (part != 7).any()
        part.fill_(7)
        assert (room == 7).all()


@needs_triton
@needs_interpreter
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
@pytest.mark.parametrize("operation", ["dual_cast", "outer_product"])
def test_the_first_use_examples_pass_and_can_fail(operation, format):
    interpreter.speed_up()
    format = FORMATS[format]
    problem = Problem(operation, Device("cpu"), format, torch.bfloat16, 45, 70, columns=24, groups=3)
    problem = replace(problem, out_dtype=torch.bfloat16, a_format=format)
    kernels = {kernel.name: kernel for kernel in all_kernels()}
    kernel, oracle = (kernels[f"{backend}.{operation}"] for backend in ("triton", "reference"))
    kinds = [{}, {"options": ("no rows", "stochastic", "hadamard")}, {"across": True}]
    for kind in kinds if operation == "dual_cast" else kinds[:1]:
        assert first_use.find_fault(kernel, oracle, replace(problem, **kind)) is None
    shifted = replace(kernel, run=lambda job: oracle.run(job._replace(offsets=job.offsets // 2)))
    assert "differ" in first_use.find_fault(shifted, oracle, problem)


@needs_triton
@pytest.mark.parametrize("arch", CARDS)
def test_each_card_gets_its_weight_gradient(arch):
    options = {"columns": 2048, "out_dtype": torch.bfloat16, "a_format": MXFP8, "groups": 8}
    chosen = explain_problem(Problem("outer_product", CARDS[arch], MXFP8, None, 7168, 16384, **options)).kernel
    ahead_of_triton = dict.fromkeys(["sm_89", "sm_90"], "native.fp8_outer_product") | {"sm_100": "vendor.outer_product"}
    assert chosen == ahead_of_triton.get(arch, "triton.outer_product")


def test_all_three_products_keep_the_vendors_contract():
    offsets, grad = ends_of([162, 0, 83]), varied(250, 128, dtype=torch.bfloat16)
    operands = [leaf(250, 128, dtype=torch.bfloat16), leaf(3, 128, 128, dtype=torch.bfloat16)]
    expected = step(lambda a, b: grouped_mm(a, b, offsets), operands, grad)
    with standing_in("sm_100") as calls, mx.use_backends("vendor", "reference"):
        step(lambda a, b: grouped_mm(a, b, offsets), operands, grad)
        calls.clear()  # The first step checks each kernel too.
        actual = step(lambda a, b: grouped_mm(a, b, offsets), operands, grad)
    assert [call.name for call in calls] == ["_scaled_grouped_mm"] * 3
    assert all(relative_error(ours, theirs) < 4e-3 for ours, theirs in zip(actual, expected, strict=True))
    assert not actual[2][1].any()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4"])
def test_a_step_on_cuda_never_waits_for_the_card(recipe):
    operands = [leaf(*shape, dtype=torch.bfloat16).cuda() for shape in ((245, 128), (3, 128, 128))]
    offsets = ends_of([162, 0, 83]).cuda()
    step(lambda a, b: grouped_mm(a, b, offsets, recipe), operands)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step(lambda a, b: grouped_mm(a, b, offsets, recipe), operands)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(each.isfinite().all() for each in results)


def launch_gated():
    from mxtensor._backends.triton import dual_cast, hashes

    plain = step_casts("mxfp8", ends_of([128] * 4))[0]
    for part in (Part.VALUES, Part.GRADIENTS):
        grad = None if part is Part.VALUES else plain.x
        gated = Gated(plain.x, plain.x, grad, int(part), Nonlinearity(Gating.SEPARATE, int(Activation.SILU)))
        dual_cast.dual_cast(plain._replace(x=gated.stand_in(), gated=gated))
    hashes.row_hashes(plain.x)


@pytest.mark.slow
@pytest.mark.parametrize("arch", CARDS)
def test_gated_casts_and_hashes_compile_without_spills(arch):
    kernels = compiled(arch, launch_gated)
    assert [kernel.name for kernel in kernels] == ["dual_cast_kernel"] * 2 + ["row_hashes_kernel"]
    for kernel in kernels:
        kernel.check()
