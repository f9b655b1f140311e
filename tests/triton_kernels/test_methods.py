"""What is particular to each way of computing a product."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

from mxtensor._backends import reference
from mxtensor._backends.interface import Epilogue, Product
from mxtensor._backends.triton.settings import Tiling
from mxtensor._formats import FORMATS
from mxtensor._layouts import CANONICAL, SWIZZLED, Packed, pack_codes, row_bytes, unpack_codes
from tests.support import numerics
from tests.support.gpu import posing_as
from tests.support.numerics import DTYPES, assert_equal, assert_product, reference_quantize, relative_error, varied
from tests.triton_kernels.harness import BY_NAME, DEVICE, PRODUCTS, expected, on_card, packed, run
from tests.triton_kernels.test_compilation import Case

pytest.importorskip("triton")
from mxtensor._backends.triton import panels
from mxtensor._backends.triton.launch import recording

BF16 = torch.bfloat16


def with_poisoned_padding(b):
    codes = unpack_codes(b.data, b.format.element.bits).clone()
    codes[..., b.length :] = 2**b.format.element.bits - 1
    return b._replace(data=pack_codes(codes, b.format.element.bits))


@st.composite
def products(draw, pairs, dtypes=DTYPES, grouped=True, across=True, even_depth=False):
    """Ragged products with every option, as far as a method takes them."""
    torch.manual_seed(draw(st.integers(0, 99)))
    (left, right), dtype = draw(st.sampled_from(pairs)), draw(st.sampled_from(dtypes))
    rows, columns = draw(st.sampled_from([1, 7, 33, 131])), draw(st.sampled_from([1, 24, 137, 300]))
    depth = draw(st.sampled_from([2, 70, 300, 530])) + (0 if even_depth else draw(st.integers(0, 1)))
    across = across and draw(st.booleans())
    offsets = bias = None
    if grouped and draw(st.booleans()):
        offsets = torch.randint(rows + 1, (3, 2)).int().sort(0).values[:, 0]
    elif draw(st.booleans()):
        shape = draw(st.sampled_from([(), (columns,), (rows, 1), (rows, columns)]))
        bias = varied(*shape, dtype=draw(st.sampled_from([dtype, torch.float32]))) * 8
    b = packed(right, *([] if offsets is None else [3]), *((depth, columns) if across else (columns, depth)))
    b = with_poisoned_padding(b).arranged(draw(st.sampled_from([CANONICAL, SWIZZLED])))
    a = varied(depth, rows, dtype=dtype).t() if draw(st.booleans()) else varied(rows, depth, dtype=dtype)
    if left is not None and draw(st.booleans()):
        a = with_poisoned_padding(packed(left, values=a))
    alpha, beta = draw(st.sampled_from([(1.0, 1.0), (0.3, -2.0)]))
    return Product(a, b, Epilogue(dtype, bias, alpha, beta), offsets, across, FORMATS.get(left))


def check(arch, method, p, setting=None):
    with on_card(arch, setting):
        out = run(PRODUCTS[method], p)
    assert out.dtype == p.epilogue.out_dtype and out.is_contiguous()
    assert_product(out, expected(p))


WEIGHT_ONLY = [(None, name) for name in numerics.FORMATS]
MX_PAIRS = [("mxfp8", "mxfp8"), ("mxfp4", "mxfp4"), ("mxfp8", "mxfp4"), ("mxfp4", "mxfp8_e5m2")]


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
@hypothesis_settings(max_examples=20)
@given(p=products([*WEIGHT_ONLY, ("nvfp4", "mxfp6_e3m2"), ("mxint8", "nvfp4")]))
@pytest.mark.slow_without_a_card
def test_decoded(arch, p):
    check(arch, "decoded", p)


@pytest.mark.parametrize(
    "arch, pairs",
    [("sm_100", MX_PAIRS), ("sm_120", [("nvfp4", "nvfp4")]), ("gfx950", MX_PAIRS)],
    ids=lambda v: str(v)[:7],
)
@hypothesis_settings(max_examples=10)
@given(data=st.data())
def test_scaled(arch, pairs, data):
    check(arch, "scaled", data.draw(products(pairs, across=False, even_depth=True)))


@pytest.mark.parametrize(
    "strategy",
    [
        products([pair for pair in WEIGHT_ONLY if "nvfp4" not in pair], [BF16], grouped=False),
        products([(None, "nvfp4")], [BF16, torch.float16], grouped=False, across=False),
        products([("nvfp4", "mxfp4"), ("mxfp8", "mxfp4")], grouped=False),
    ],
    ids=["mx", "nvfp4", "quantized rows"],
)
@hypothesis_settings(max_examples=10)
@given(data=st.data())
def test_panels(strategy, data):
    with mock.patch.object(panels, "SCRATCH_BYTES", 1):
        check(None, "panels", data.draw(strategy))


@pytest.mark.parametrize("across", [False, True])
@pytest.mark.parametrize("method", ["decoded", "panels"])
def test_an_empty_sum_leaves_the_bias(method, across):
    format = "mxfp4" if method == "panels" and across else "nvfp4"
    b, bias = reference_quantize(varied(0, 5) if across else varied(5, 0), format)._packed, varied(5, dtype=BF16)
    with on_card():
        out = run(PRODUCTS[method], Product(varied(3, 0, dtype=BF16), b, Epilogue(BF16, bias), across=across))
    assert_equal(out, bias.expand(3, 5))


def test_panels_stay_within_their_scratch():
    p = Case("mxfp4", 4096, size=28672).product()
    widths = [panel.columns for _, panel in panels.column_panels(p, 2 * 28672)]
    assert sum(widths) == 28672 and max(widths) * 2 * 28672 <= panels.SCRATCH_BYTES


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
@pytest.mark.parametrize("format", numerics.FORMATS)
def test_every_code_reaches_the_tensor_cores_exactly(format, arch):
    format = FORMATS[format]
    codes = torch.arange(256).remainder(2**format.element.bits).to(torch.uint8).repeat(3)
    scales = [1, 0x7E, 0xC3] if format.has_global_scale else [20, 127, 235]
    scale = torch.tensor(scales, dtype=torch.uint8).repeat_interleave(256)[:, None]
    block = torch.nn.functional.pad(codes[:, None], (0, format.block - 1))
    global_scale = torch.ones(len(codes), 1) if format.has_global_scale else None
    for place in (0, 1):  # Each half of a pair.
        b = Packed(pack_codes(block.roll(place, 1), format.element.bits), scale, global_scale, format, format.block)
        with on_card(arch, Tiling(16, 256, 128, 4, 1)):
            out = run("triton.product", Product(torch.ones(1, format.block, dtype=BF16), b, Epilogue(torch.float32)))
        assert_equal(out[0], reference.dequantize(b, torch.float32).sum(1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_wide_rows_keep_all_their_bits(dtype):
    x = varied(5, 32, dtype=dtype)
    with on_card():
        out = run("triton.product", Product(x, packed("mxfp4", values=torch.eye(32)), Epilogue(torch.float32)))
    assert relative_error(out, x) < 2e-7


@pytest.mark.parametrize("splits", [2, 3, 64])
def test_splits_are_summed_before_the_scales_and_bias(splits):
    p = Product(varied(3, 1200, dtype=BF16), packed("nvfp4", 40, 1200), Epilogue(torch.float32, varied(40), 0.5, 3))
    tiling = Tiling(16, 64, 256, 4, 2, splits)
    with on_card(setting=tiling):
        first, second = run("triton.product", p), run("triton.product", p)
        with recording() as launches:
            run("triton.product", p)
    assert [launch.programs for launch in launches] == [min(splits, 5), 3]
    assert_product(first, expected(p))
    assert_equal(second, first)


@pytest.mark.parametrize("groups", [1, 128])
def test_a_grouped_product_is_one_launch_that_reads_nothing_on_the_host(groups):
    # Meta tensors have no values to read.
    with posing_as("sm_90", "meta"), recording() as launches:
        BY_NAME["triton.product"].run(Case("nvfp4", 300, groups=groups).product())
    assert len(launches) == 1


@pytest.mark.parametrize("layout", [CANONICAL, SWIZZLED])
@pytest.mark.parametrize("format, rows", [("mxfp4", 20), ("mxfp4", 200), ("nvfp4", 60)])
@pytest.mark.parametrize("blocks, begin", [(2, 0), (6, 0), (10, 4), (12, 0), (6, 2), (5, 0)])
def test_scales_read_as_words_take_nothing_from_their_neighbours(blocks, begin, format, rows, layout):
    """The weight is a window on one whose other scales are NaN, and so is every other row of it."""
    whole = packed(format, 2, 6, (blocks + begin) * FORMATS[format].block)
    whole.scale[:, 1::2] = whole.scale[..., :begin] = whole.format.scale.nan_code
    whole = tree_map_only(torch.Tensor, lambda part: part.to(DEVICE), whole)
    data, scale = whole.data[..., row_bytes(whole.format, begin * whole.format.block) :], whole.scale[..., begin:]
    b = whole._replace(data=data, scale=scale, length=blocks * whole.format.block).arranged(layout)
    offsets = torch.tensor([rows // 2, rows], dtype=torch.int32)
    p = Product(varied(rows, b.length, dtype=BF16), b, Epilogue(BF16), offsets)
    with on_card("sm_90"):
        out = run("triton.product", p)
    assert out[:, 1::2].isnan().all()
    assert_product(out[:, ::2], expected(tree_map_only(torch.Tensor, torch.Tensor.cpu, p))[:, ::2])
