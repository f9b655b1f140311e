"""On Hopper, no kernel overwrites a register that an unfinished `wgmma` still reads."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import mxtensor as mx
from mxtensor._formats import MXFP8
from tests.support import sass
from tests.support.ahead_of_time import compiled
from tests.support.gpu import needs_gpu, no_fallback
from tests.triton_kernels.test_compilation import Case, empty, empty_packed, run_product

LOOP = """
    /*0000*/      LDSM.16.M88.4 R{loaded}, [R2] ;
    /*0010*/      HGMMA.64x64x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0 ;
    /*0020*/      WARPGROUP.DEPBAR.LE gsb0, {allowed} ;
    /*0030*/  @P0 BRA 0x0 ;
    /*0040*/      WARPGROUP.DEPBAR.LE gsb0, 0x0 ;
    /*0050*/      MOV R8, RZ ;
    /*0060*/      EXIT ;
"""


@pytest.mark.parametrize(
    "loaded, allowed, races", [(8, "0x1", [0]), (5, "0x1", [0]), (4, "0x1", []), (12, "0x1", []), (8, "0x0", [])]
)
def test_the_reader_follows_a_loop_around(loaded, allowed, races):
    code = sass.parse(LOOP.format(loaded=loaded, allowed=allowed))
    assert [instruction.address for instruction in sass.wgmma_races(code)] == races


def run_unguarded(case):
    with mock.patch("mxtensor._backends.triton.product.must_await_dots", lambda device, tiling: False):
        run_product("triton.product", case)


def is_guarded():
    from mxtensor._backends.triton.decoding import has_racing_assembler

    return has_racing_assembler()


def test_the_reader_finds_the_race_without_the_guard():
    pytest.importorskip("triton")
    if not is_guarded():
        pytest.skip("this Triton's ptxas does not have the fault")
    assert sass.wgmma_races(compiled("sm_90", run_unguarded, Case("mxfp8", 256))[0].instructions())


QUICK = [Case("mxfp8", 256)]
SLOW = [
    *(Case(name, rows) for name in ("mxfp4", "nvfp4", "mxfp8", "mxint8") for rows in (64, 128, 512)),
    *(Case("mxfp4", rows, size=2880, groups=32) for rows in (1024, 2048, 8192)),
    *(Case("mxfp4", 256, dtype=dtype) for dtype in (torch.float16, torch.float32)),
    *(Case(name, 256, across=True) for name in ("mxfp8", "nvfp4")),
    Case("mxfp4", 16, across=True),
    Case("mxfp6_e3m2", 256),
    Case("mxfp4", 256, size=1001),
]


@pytest.mark.parametrize("case", [*QUICK, *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW)], ids=str)
def test_products_leave_pending_registers_alone(case):
    code = compiled("sm_90", run_product, "triton.product", case)[0].instructions()
    assert any(instruction.name.startswith("HGMMA") for instruction in code)
    assert not sass.wgmma_races(code)


def run_outer_product():
    from mxtensor._backends.training import OuterProduct
    from mxtensor._backends.triton.outer_product import outer_product

    columns = empty_packed("mxfp8", 4096, 4096 + 8 * MXFP8.block)._replace(length=4096)
    outer_product(OuterProduct(columns, columns, empty(8, dtype=torch.int32), MXFP8.block, torch.bfloat16))


@pytest.mark.slow
def test_the_weight_gradient_leaves_pending_registers_alone():
    code = compiled("sm_90", run_outer_product)[-1].instructions()
    assert any(instruction.name.startswith("HGMMA") for instruction in code)
    assert not sass.wgmma_races(code)


def small_integers(*shape, limit):
    return torch.randint(-limit, limit + 1, shape, device="cuda", dtype=torch.float32)


@needs_gpu
@pytest.mark.parametrize("format, groups", [("mxfp4", None), ("mxfp8", None), ("mxfp4", 2)])
@pytest.mark.parametrize("rows", [64, 128, 500])
def test_integer_products_are_exact_every_time_on_cuda(rows, format, groups):
    """Every partial sum is an integer below 2^24, so float32 holds it in any order."""
    x, weight = small_integers(rows, 8192, limit=2), small_integers(4096, 8192, limit=4)
    exact = (x.double() @ weight.double().T).bfloat16()
    x = x.bfloat16()
    with mx.use_backends("triton"), no_fallback():
        q = mx.quantize(weight.bfloat16().expand(*[groups] * bool(groups), -1, -1), format)
        assert (q.dequantize() == weight).all()
        if groups is None:
            assert mx.explain(x, q).kernel == "triton.product"
        offsets = torch.tensor([rows // 3, rows], dtype=torch.int32, device="cuda")
        wrong = torch.zeros((), dtype=torch.int64, device="cuda")
        for _ in range(200):
            out = F.linear(x, q) if groups is None else F.grouped_mm(x, q.transpose(-2, -1), offs=offsets)
            wrong += (out != exact).sum()
    assert wrong == 0
