"""The FP8 kernels compile for every card, to the intended instructions, and stay inside their tensors."""

import pytest
import torch

from mxtensor._backends import reference
from mxtensor._backends.examples import sample, sample_offsets, sample_packed
from mxtensor._backends.interface import Epilogue, Product
from mxtensor._formats import FORMATS, FP8_BLOCK
from mxtensor._layouts import CANONICAL
from tests.backends.test_casts import round_trip
from tests.support.ahead_of_time import CARDS, compiled
from tests.support.backend_triton import BACKENDS, interpreting
from tests.support.gpu import posing_as
from tests.support.interpreter import checking_addresses
from tests.support.numerics import assert_product
from tests.triton_kernels.harness import BY_NAME
from tests.triton_kernels.test_compilation import Case, empty, empty_packed, matrix, run_product

FP8_CORES = {
    "sm_100": r"tcgen05\.mma\S*kind::f8f6f4",
    "sm_120": r"mma\.sync\S*\.e4m3\.e4m3",
    "gfx950": r"v_mfma\w*(f8f6f4|fp8_fp8)",
}
CASES = [
    Case("fp8", 1),
    Case("fp8", 64, bias=True),
    Case("fp8", 256, "fp8"),
    Case("fp8", 16, "fp8"),
    Case("fp8_block", 1),
    Case("fp8_block", 256),
    Case("fp8_block", 256, "fp8_block"),
    Case("fp8_block", 128, "fp8_block", size=2880, groups=32),
    Case("fp8_tensor", 256, dtype=torch.float32),
    Case("fp8_block", 16, dtype=torch.float16),
    Case("fp8_block", 4096, groups=8, across=True),
]


def run_casts(name, dtype, transposed):
    x = empty(4096, 4096, dtype=dtype)
    packed = empty_packed(name, 4096, 4096)
    BY_NAME["triton.fp8_quantize"].run(
        x.t() if transposed else x, packed.format, "even", packed.global_scale, CANONICAL
    )
    BY_NAME["triton.fp8_dequantize"].run(packed, dtype)


CASTS = [("fp8_block", torch.bfloat16, False), ("fp8", torch.float16, False), ("fp8_block", torch.float32, True)]


@pytest.mark.parametrize(
    "arch, name, dtype, transposed",
    matrix([(arch, *cast) for arch in CARDS for cast in CASTS], []),
    ids=str,
)
def test_casts_compile(arch, name, dtype, transposed):
    quantize, dequantize = compiled(arch, run_casts, name, dtype, transposed)
    quantize.check()
    dequantize.check(wide_loads=False)
    assert not quantize.has(r"\.ftz|div\.(full|approx)"), "the reference's bytes need IEEE arithmetic"


@pytest.mark.parametrize(
    "arch, case", matrix([(arch, case) for arch in CARDS for case in CASES], [("sm_100", CASES[6])]), ids=str
)
def test_products_compile_and_use_fp8_cores_only_where_their_sums_are_exact(arch, case):
    kernels = compiled(arch, run_product, "triton.fp8_product", case)
    (kernel,) = (kernel for kernel in kernels if kernel.name == "fp8_product_kernel")
    if case.activations and arch in FP8_CORES:
        kernel.check(FP8_CORES[arch] if case.rows == 256 else None)
    else:
        kernel.check(r"mma\S*(bf16|kind::f16)|v_mfma_f32_\w+bf16")
        assert not kernel.has(r"mma\S*(e4m3|f8f6f4)|v_mfma\w*(fp8|f8f6f4)")


@pytest.mark.skipif(not any(backend.interpreted for backend in BACKENDS), reason="needs Triton's interpreter")
@pytest.mark.parametrize(
    "arch, rows, name, groups",
    [("sm_100", 5, "fp8", None), ("sm_100", 70, "fp8_block", 3), ("sm_90", 3, "fp8_block", None)],
)
def test_a_cards_own_tiles_splits_and_cores_give_the_reference(arch, rows, name, groups):
    format, depth = FORMATS[name], 9 * FP8_BLOCK.block + 5
    b = sample_packed(format, *([groups] if groups else []), 70, depth)
    offsets = groups and sample_offsets(rows, groups)
    p = Product(sample(rows, depth, dtype=torch.bfloat16), b, Epilogue(torch.float32), offsets, a_format=format)
    with interpreting(), posing_as(arch), checking_addresses():
        out = BY_NAME["triton.fp8_product"].run(p)
    assert_product(out, reference.product(p._replace(epilogue=Epilogue(torch.float64))))


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.name)
@pytest.mark.parametrize("name", ["fp8", "fp8_block"])
def test_casts_give_the_references_bytes(backend, name):
    x = sample(130, 140, dtype=torch.bfloat16)
    x[3, 7] = torch.inf
    assert round_trip(backend, x, name).isnan().sum() == 1
