"""No launch setting, offset or size takes a kernel outside its tensors."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from mxtensor._backends import reference
from mxtensor._backends.interface import Epilogue, Problem, Product
from mxtensor._backends.triton import settings
from mxtensor._formats import MXFP4, MXFP8, NVFP4
from mxtensor._layouts import CANONICAL, SWIZZLED
from tests.support.gpu import CARDS, needs_gpu
from tests.support.numerics import assert_equal, assert_product, varied
from tests.triton_kernels.harness import BY_NAME, DEVICE, PRODUCTS, Guarded, candidates, expected, on_card, packed, run

BF16 = torch.bfloat16


def table_entries():
    """Each distinct tile that the tables can give, with a card and a problem that it is meant for."""
    entries = {}
    kinds = [(MXFP4, None, BF16), (MXFP8, None, BF16), (NVFP4, None, torch.float16), (MXFP4, MXFP4, BF16)]
    for arch, card in CARDS.items():
        for format, a_format, dtype in [*kinds, (MXFP8, MXFP8, BF16)]:
            for rows in (1, 16, 32, 64, 128, 256, 4096):
                problem = Problem(
                    "product", card, format, dtype, rows, 4096, columns=4096, out_dtype=dtype, a_format=a_format
                )
                tiling = candidates(problem)[0]._replace(splits=1)
                # Warps and stages change no address, but choose the order along the depth.
                key = (
                    tiling[:3],
                    tiling.method,
                    settings.uses_mma_sync(card, tiling),
                    card.arch if DEVICE == "cuda" else "",
                )
                entries.setdefault(key, pytest.param(arch, tiling, problem, id=f"{arch}-{'-'.join(map(str, tiling))}"))
    return list(entries.values())


@pytest.mark.parametrize("arch, tiling, problem", table_entries())
def test_512_rows_and_then_384_under_every_tiling(arch, tiling, problem):
    columns, depth = 48, tiling.depth + 6
    b = packed(problem.format.name, columns, depth)
    for rows in (512, 384):
        p = Product(varied(rows, depth, dtype=problem.dtype), b, Epilogue(problem.dtype), a_format=problem.a_format)
        with on_card(arch, tiling):
            assert_product(run(PRODUCTS[tiling.method], p), expected(p))


def cast_tiles():
    """The table's, and some of other proportions."""
    own = {
        settings.cast_tile(each, CARDS["sm_90"], rows, 4096, False)
        for each in ("quantize", "row_maxima")
        for rows in (1, 4096)
    }
    others = [(4, 512, 4), (16, 128, 4), (32, 256, 8), (64, 128, 4), (32, 128, 2), (128, 64, 8)]
    return sorted(own | {settings.CastTile(*tile) for tile in others})


@pytest.mark.parametrize(
    "tile", [pytest.param(t, marks=[pytest.mark.slow] * (t.rows < 16), id=str(tuple(t))) for t in cast_tiles()]
)
def test_512_rows_and_then_384_under_every_cast_tile(tile):
    for rows, layout in (512, SWIZZLED), (384, CANONICAL):
        x = varied(rows, 70, dtype=BF16) if layout == SWIZZLED else varied(70, rows, dtype=BF16).t()
        wanted = packed("nvfp4", values=x)
        with on_card(setting=tile):
            data, scale = run("triton.quantize", x, NVFP4, "even", wanted.global_scale, layout)
            if layout == CANONICAL:
                assert_equal(run("triton.row_maxima", x), reference.row_maxima(x))
                assert_equal(run("triton.dequantize", wanted, BF16), reference.dequantize(wanted, BF16))
        assert_equal(data, wanted.data)
        assert_equal(scale, wanted.arranged(layout).scale)


OFFSETS = st.one_of(st.integers(-5, 50), st.sampled_from([-(2**31), 2**31 - 1, 2**30]))


@pytest.mark.parametrize("arch, method, a_format", [(None, "decoded", None), ("sm_100", "scaled", NVFP4)])
@hypothesis_settings(max_examples=25)
@given(offsets=st.lists(OFFSETS, min_size=1, max_size=5), across=st.booleans())
@pytest.mark.slow_without_a_card
def test_bad_offsets_are_clamped_and_made_to_rise(arch, method, a_format, offsets, across):
    offsets, across = torch.tensor(offsets, dtype=torch.int32), across and method == "decoded"
    p = Product(
        varied(40, 34, dtype=BF16), packed("nvfp4", len(offsets), 34, 34), Epilogue(BF16), offsets, across, a_format
    )
    with on_card(arch):
        out = run(PRODUCTS[method], p)
    assert_product(out, expected(p._replace(offsets=offsets.clamp(0, 40).cummax(0).values)))


@pytest.mark.skipif(DEVICE == "cuda", reason="it reads outside a tensor, which only the interpreter can catch safely")
def test_the_harness_catches_a_stray_access():
    wanted = packed("mxfp8", 4, 64)
    with on_card(), pytest.raises(Exception, match="outside the tensors"):
        run("triton.dequantize", wanted._replace(length=96), BF16)
    with Guarded() as guards:
        torch.empty(4).as_strided((5,), (1,)).zero_()
    with pytest.raises(AssertionError):
        guards.check()


def far_apart(tensor, dim):
    """The same values, with 2^31 elements between the first and the last along `dim`. Little of that is touched."""
    strides = list(tensor.contiguous().stride())
    strides[dim] = 2**31 // (tensor.shape[dim] - 1) + 2**20
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=DEVICE).copy_(tensor)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_casts_reach_past_2_to_the_31(dim):
    x = varied(3, 3, 33, dtype=BF16)
    wanted = packed("mxfp4", values=x)
    with on_card():
        assert_equal(run("triton.quantize", far_apart(x, dim), MXFP4, "even", None, CANONICAL)[0], wanted.data)
        assert_equal(run("triton.row_maxima", far_apart(x, dim)), reference.row_maxima(x))
        if dim < 2:
            spread = wanted._replace(data=far_apart(wanted.data, dim), scale=far_apart(wanted.scale, dim))
            assert_equal(run("triton.dequantize", spread, BF16), reference.dequantize(wanted, BF16))


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    "arch, method, across", [(None, "decoded", False), (None, "decoded", True), ("sm_100", "scaled", False)]
)
def test_products_reach_past_2_to_the_31(arch, method, across, dim):
    b, offsets = packed("mxfp8", 3, 33, 33), torch.tensor([1, 2, 3], dtype=torch.int32)
    p = Product(varied(3, 33, dtype=BF16), b, Epilogue(BF16), offsets, across, MXFP8 if arch else None)
    spread = p._replace(a=far_apart(p.a, dim), b=b._replace(data=far_apart(b.data, dim), scale=far_apart(b.scale, dim)))
    with on_card(arch):
        assert_product(run(PRODUCTS[method], spread), expected(p))


def test_a_launch_runs_with_its_tensors_device_current():
    launch = pytest.importorskip("mxtensor._backends.triton.launch", reason="Triton is not installed")
    calls = mock.MagicMock()
    with (
        mock.patch.object(launch, "INTERPRETED", mock.Mock(value=False)),
        mock.patch("torch.cuda.device", calls.device),
    ):
        launch.launch(calls.kernel, 3, torch.device("cuda", 1))
    names = [call[0] for call in calls.mock_calls]
    assert names[:3] == ["device", "device().__enter__", "kernel.warmup"]
    assert names[-2:] == ["kernel.warmup().__getitem__()", "device().__exit__"]
    calls.device.assert_called_once_with(torch.device("cuda", 1))


@needs_gpu
def test_a_product_follows_a_side_stream_on_the_last_cuda_device():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    p = Product(varied(4, 512, dtype=BF16), packed("mxfp4", 64, 512), Epilogue(BF16))
    b, x = p.b._replace(data=p.b.data.to(device), scale=p.b.scale.to(device)), p.a.to(device)
    late = p._replace(a=torch.zeros_like(x), b=b)
    BY_NAME["triton.product"].run(late)  # Compiling takes longer than the sleep below.
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        torch.cuda._sleep(10**8)
        late.a.copy_(x)
        with torch.cuda.device(0):
            out = BY_NAME["triton.product"].run(late)
    torch.cuda.synchronize(device)
    assert_product(out, expected(p))
