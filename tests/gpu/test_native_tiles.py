"""The kernels for many rows: on the card if there is one, and otherwise on the host."""

import gc
import weakref
from contextlib import contextmanager
from itertools import product
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

from mxtensor import _compat
from mxtensor._backends import first_use, reference
from mxtensor._backends.interface import Epilogue, Problem, Product, describe_device
from mxtensor._backends.native import decode, driver, expand, matmul, mixed, programs
from mxtensor._backends.reference import training as training_reference
from mxtensor._backends.training import DualCast, OuterProduct
from mxtensor._formats import FORMATS, MXFP4, MXFP8
from mxtensor._layouts import Packed, pack_codes
from tests.support.ahead_of_time import CARDS
from tests.support.gpu import posing_as
from tests.support.native_host import on_host
from tests.support.numerics import DTYPES, MAIN_FORMATS, assert_equal, assert_product, relative_error, varied
from tests.triton_kernels.harness import DEVICE, Guarded, expected, packed
from tests.triton_kernels.test_compilation import empty_packed

BF16 = torch.bfloat16
CAPABILITY = describe_device(torch.device("cuda", 0)).capability if DEVICE == "cuda" else None
# Larger sizes reach what only a card is quick enough for: several tiles a block, and laps of the ring.
ROWS, COLUMNS, DEPTHS = [1, 40, 259], [8, 136], [32, 96]
if DEVICE == "cuda":
    ROWS, COLUMNS, DEPTHS = [*ROWS, 700, 2100], [*COLUMNS, 392, 4360], [*DEPTHS, 1056, 2880]

needs_hopper = pytest.mark.skipif(CAPABILITY != 90, reason="needs an sm_90 card")
slow_on_the_host = [pytest.mark.slow] * (DEVICE == "cpu")


@contextmanager
def as_on(capability):
    """With two processors, a block takes several tiles even of a small product."""
    if DEVICE == "cpu":
        with on_host("sm_90", flags=("-O2",)), mock.patch.object(_compat, "reserved_processors", lambda: 130):
            yield
    elif CAPABILITY not in (capability, 90):
        pytest.skip(f"needs an sm_{capability} card")
    else:
        yield


@pytest.fixture(params=[89, 90], ids=lambda capability: f"sm_{capability}-{DEVICE}")
def engine(request):
    chosen = matmul.engine_of(CARDS[f"sm_{request.param}"])
    with as_on(request.param), mock.patch.object(matmul, "engine_of", lambda device: chosen):
        yield chosen


def run(function, *arguments):
    """With results and scratch that start as NaN, between guards."""
    arguments = tree_map_only(torch.Tensor, lambda tensor: tensor.to(DEVICE), arguments)
    with Guarded() as guards:
        result = function(*arguments)
    guards.check()
    return result.cpu()


@contextmanager
def without_repairs():
    """Leaves the FP8 tensor cores' own results, and collects whether the product doubted any."""
    doubted, prepare_launch = [], matmul._prepare_launch

    def first_only(plan, is_e4m3, *epilogue):
        return prepare_launch(plan, is_e4m3, *epilogue) if is_e4m3 else lambda *addresses: None

    def note_flag(guards):
        scratch = guards.rooms[-1]
        doubted.append(bool(scratch[-4096 - 256 :][:4].any()))

    with mock.patch.object(matmul, "_prepare_launch", first_only), mock.patch.object(Guarded, "check", note_flag):
        yield doubted


@st.composite
def products(draw, pairs, dtypes, depths=DEPTHS, bias_by_row=False):
    torch.manual_seed(draw(st.integers(0, 99)))
    (left, right), dtype = draw(st.sampled_from(pairs)), draw(st.sampled_from(dtypes))
    rows, columns, depth = (draw(st.sampled_from(sizes)) for sizes in (ROWS, COLUMNS, depths))
    a, offsets, bias = varied(rows, depth, dtype=dtype if left else BF16), None, None
    if draw(st.booleans()):
        offsets = torch.randint(rows + 1, (3,)).int().sort().values
        a[offsets[-1] :] = torch.nan
    elif draw(st.booleans()):
        bias = (
            varied(*draw(st.sampled_from([(), (1, columns), *[(rows, 1), (rows, columns)] * bias_by_row])), dtype=dtype)
            * 8
        )
    if left is not None and draw(st.booleans()):
        a = packed(left, values=a)
    b = packed(right, *([] if offsets is None else [3]), columns, depth)
    alpha, beta = draw(st.sampled_from([(1.0, 1.0), (0.3, -2.0)]))
    return Product(a, b, Epilogue(dtype, bias, alpha, beta), offsets, a_format=FORMATS.get(left))


MX_PAIRS = [("mxfp8", "mxfp8"), ("mxfp4", "mxfp4"), ("mxfp8", "mxfp4")]
EXAMPLES = 25 if DEVICE == "cuda" else 5


@pytest.mark.slow_without_a_card
def test_several_tiles_a_block_and_laps_of_the_ring(engine):
    p = Product(varied(259, 544, dtype=BF16), packed("mxfp4", 8, 544), Epilogue(BF16, varied(8)), a_format=MXFP8)
    with mock.patch.object(_compat, "reserved_processors", lambda: 1000):
        assert_product(run(matmul.FP8_KERNEL.run, p), expected(p))


@settings(max_examples=EXAMPLES)
@given(p=products(MX_PAIRS, [BF16, torch.float16] if DEVICE == "cuda" else [BF16]))
def test_fp8_products(engine, p):
    assert_product(run(matmul.FP8_KERNEL.run, p), expected(p))


@settings(max_examples=EXAMPLES)
@given(p=products([("mxfp8", "mxfp8"), ("nvfp4", "nvfp4")], [BF16, torch.float32]))
def test_expanded_products(engine, p):
    assert_product(run(matmul.EXACT_KERNEL.run, p), expected(p))


def test_ordinary_operands_stay_on_the_fp8_tensor_cores(engine):
    x = varied(40, 512, dtype=BF16)
    x[3], x[:, 7] = 0, x[:, 7] * 300
    p = Product(x, packed("mxfp8", 24, 512), Epilogue(BF16), a_format=MXFP8)
    with without_repairs() as doubted:
        assert_product(run(matmul.FP8_KERNEL.run, p), expected(p))
    assert doubted == [False]


def huge_block_meets_zeros(x, w):
    x[:, :32] *= 1e6
    w[:, :32] = 0


def huge_weights_meet_zeros(x, w):
    huge_block_meets_zeros(w, x)


def equal_small_values_are_all_lost(x, w):
    x[:], w[:] = 2**-10, 1
    x[:, 0], w[:, 0] = 448, 2**-6


def large_terms_cancel(x, w):
    x[:, 0] = x[:, 1] = 2**13
    w[:, 1] = -w[:, 0]


def outliers_of_both_operands_cancel(x, w):
    x[:, :2], w[:, 0], w[:, 1] = 32, 32, -32


def scales_far_from_one(x, w):
    x *= 1e30
    w *= 1e-30


HARD = [
    huge_block_meets_zeros,
    huge_weights_meet_zeros,
    equal_small_values_are_all_lost,
    large_terms_cancel,
    outliers_of_both_operands_cancel,
    scales_far_from_one,
]


@pytest.mark.parametrize("harden", HARD)
def test_where_fp8_would_miss_the_bound_the_exact_route_runs(engine, harden):
    x, w = torch.randn(20, 256), torch.randn(16, 256)
    harden(x, w)
    p = Product(x.bfloat16(), packed("mxfp8", values=w), Epilogue(BF16), a_format=MXFP8)
    assert_product(run(matmul.FP8_KERNEL.run, p), expected(p))
    with without_repairs() as doubted:
        error = relative_error(run(matmul.FP8_KERNEL.run, p), expected(p))
    assert doubted == [True]
    # sm_90 has FP8 only in wgmma. It runs sm_89's instruction in float16, with wider sums.
    assert not error <= 4e-3 or ("cancel" in harden.__name__ and CAPABILITY == 90 and engine is matmul.WARPS)


def test_a_small_row_is_not_lost_among_others(engine):
    x, w = torch.randn(20, 256), torch.randn(16, 256)
    x[3] *= 2**-20
    x[3, 0], w[:, 0] = 1, 0
    p = Product(x.bfloat16(), packed("mxfp8", values=w), Epilogue(BF16), a_format=MXFP8)
    assert_product(run(matmul.FP8_KERNEL.run, p)[3], expected(p)[3])


@settings(max_examples=40)
@given(
    sizes=st.tuples(st.floats(0, 12), st.floats(0, 6)),
    places=st.lists(st.integers(0, 383), min_size=2, max_size=2, unique=True),
    mean=st.sampled_from([0, 0, 2]),
)
@pytest.mark.slow_without_a_card
def test_the_bound_holds_on_both_sides_of_a_doubt(sizes, places, mean):
    x, w = torch.randn(16, 384) + mean, torch.randn(16, 384) + mean
    x[:, places] = 2 ** sizes[0]
    w[:, places] = torch.tensor([1, -1]) * 2 ** sizes[1]
    p = Product(x.bfloat16(), packed("mxfp8", values=w), Epilogue(BF16), a_format=MXFP8)
    with as_on(89):
        assert_product(run(matmul.FP8_KERNEL.run, p), expected(p))


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4"], ids=lambda name: f"{name}-{DEVICE}")
def test_every_code_at_every_distance_below_its_rows_scale_rounds_as_torch_does(name):
    format, distances = FORMATS[name], torch.arange(24)
    codes = torch.arange(256).remainder(2**format.element.bits).to(torch.uint8)
    codes[codes % 128 == 127] = 0
    scale = (130 - distances)[:, None].repeat(1, 12).to(torch.uint8)
    scale[:, 8:] = 130
    b = Packed(pack_codes(codes.repeat(2)[:384], format.element.bits).repeat(24, 1), scale, None, format, 384)

    def expanded(b):
        room = b.data.new_empty(24 * (384 + 16))
        expand.of_packed(b, 384, to_e4m3=True)(*b[:3], 0, room.data_ptr(), room.data_ptr() + 24 * 384, 0, 0)
        return room

    with as_on(89):
        room = run(expanded, b)
    values, facts = room[: 24 * 384].view(torch.float8_e4m3fn).view(24, 384).float(), room[24 * 384 :].view(24, 16)
    wanted = reference.dequantize(b, torch.float32) / facts.view(torch.float32)[:, :1]
    assert wanted.abs().amax(1).min() > 224
    assert_equal(values, wanted.to(torch.float8_e4m3fn).float())
    measured = torch.stack([wanted.square().sum(1), (values - wanted).square().sum(1)], 1)
    torch.testing.assert_close(facts.view(BF16)[:, 2:4].float(), measured, rtol=0.03, atol=0)


def test_a_block_of_zeros_under_a_large_scale_hides_nothing(engine):
    b = packed("mxfp8", values=varied(8, 64) * 1e-25)
    b.data[:, :32], b.scale[:, 0] = 0, torch.tensor([127, 140, 200, 254] * 2)
    for row in range(4):
        p = Product(varied(3, 64, dtype=BF16), b.take(torch.tensor([row] * 8)), Epilogue(BF16), a_format=MXFP8)
        assert_product(run(matmul.FP8_KERNEL.run, p), expected(p))


@pytest.mark.slow_without_a_card
def test_the_first_use_check_covers_the_exact_route_too():
    with as_on(90):
        card = describe_device(torch.device(DEVICE, 0))
        problem = Problem("product", card, MXFP8, BF16, 600, 64, columns=8, out_dtype=BF16, a_format=MXFP8)
        oracle = next(kernel for kernel in reference.KERNELS if kernel.operation == "product")
        assert first_use.find_fault(matmul.FP8_KERNEL, oracle, problem) is None
        with without_repairs():
            assert "differs" in first_use.find_fault(matmul.FP8_KERNEL, oracle, problem)


def test_only_doubted_tiles_are_computed_again(engine):
    x, w = torch.randn(300, 128), torch.randn(8, 128)
    huge_block_meets_zeros(x[290:], w)
    p = Product(x.bfloat16(), packed("mxfp8", values=w), Epilogue(BF16), a_format=MXFP8)
    prepare_launch = matmul._prepare_launch

    def doubling_repairs(plan, is_e4m3, epilogue):
        return prepare_launch(plan, is_e4m3, epilogue if is_e4m3 else epilogue._replace(alpha=2 * epilogue.alpha))

    with mock.patch.object(matmul, "_prepare_launch", doubling_repairs):
        out = run(matmul.FP8_KERNEL.run, p)
    assert_product(out, expected(p) * torch.where(torch.arange(300) < 256, 1, 2)[:, None])


@pytest.mark.slow_without_a_card
def test_non_finite_values_reach_only_their_own_results(engine):
    x, w = varied(20, 128, dtype=BF16), varied(16, 128)
    x[0, 5], x[1, 70], w[7, 100] = torch.nan, torch.inf, torch.nan
    p = Product(x, packed("mxfp4", values=w), Epilogue(BF16), a_format=MXFP4)
    out, wanted = run(matmul.FP8_KERNEL.run, p), expected(p)
    assert_equal(out.isnan(), wanted.isnan())
    assert_product(out.nan_to_num(), wanted.nan_to_num())


@pytest.mark.parametrize("depth", [1, 50, 75])
def test_padding_never_reaches_a_product(engine, depth):
    a, b = packed("mxfp8", 9, depth), packed("mxfp8", 8, depth)
    a.data[:, depth:], b.data[:, depth:] = 0x7F, 0x7E
    p = Product(a, b, Epilogue(BF16), a_format=MXFP8)
    assert_product(run(matmul.FP8_KERNEL.run, p), expected(p))


def grouped_columns(x, offsets, format):
    column_global = torch.rand(len(offsets), 1, 1) / 50 + 0.01 if format.has_global_scale else None
    cast = DualCast(x, offsets, None, column_global, None, format, format.default_rule, False, True, False, False, 16)
    return Packed(*training_reference.dual_cast(cast)[2:], column_global, format, len(x))


@pytest.mark.parametrize(
    "name, in_fp8, dtype", [("mxfp8", True, BF16), ("mxfp4", True, BF16), ("nvfp4", False, torch.float32)]
)
@pytest.mark.parametrize("counts", [[0, 162, 0, 83, 1], [128, 128], [0]], ids=str)
def test_weight_gradients(engine, counts, name, in_fp8, dtype):
    offsets, widths = torch.tensor(counts).cumsum(0, dtype=torch.int32), (300, 264) if DEVICE == "cuda" else (9, 16)
    operands = [varied(sum(counts) + 3, width) for width in widths]
    operands[0][-3:] = torch.nan
    p = OuterProduct(*(grouped_columns(x, offsets, FORMATS[name]) for x in operands), offsets, 16, dtype)
    out = run(lambda p: matmul.outer_product(p, in_fp8), p)
    assert_product(out, training_reference.outer_product(p._replace(out_dtype=torch.float32)))
    assert not out[torch.tensor(counts) == 0].any()


@pytest.mark.parametrize("ends", [[90, 10, 90, 10], [-5, 2**31 - 1, 3, 70]], ids=str)
def test_bad_offsets_reach_nothing_outside(engine, ends):
    good, bad = torch.tensor([10, 20, 30, 90], dtype=torch.int32), torch.tensor(ends, dtype=torch.int32)
    columns = grouped_columns(varied(90, 8), good, MXFP8)
    run(lambda p: matmul.outer_product(p, True), OuterProduct(columns, columns, bad, 16, BF16))
    run(matmul.FP8_KERNEL.run, Product(packed("mxfp8", 90, 32), packed("mxfp8", 4, 8, 32), Epilogue(BF16), bad))


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: f"{dtype}-{DEVICE}")
@pytest.mark.parametrize("name", MAIN_FORMATS)
def test_activations_are_rounded_as_the_reference_quantizes_them(name, dtype):
    format, patterns = FORMATS[name], torch.arange(-(2**15), 2**15).to(torch.int16)
    patterns = torch.cat([patterns, patterns[torch.randperm(2**16)[: 2**14]]])
    x = (patterns.int() << 16 | torch.randint(2**16, patterns.shape).int()) if dtype == torch.float32 else patterns
    x = x.view(dtype).view(-1, 2048)
    q = packed(name, values=x)
    wanted = reference.dequantize(q._replace(global_scale=None), torch.float32) / (2048 if name == "nvfp4" else 1)

    def rounded(p):
        return expand.left_operand(p, p.problem())(p.a, None)[0]

    with as_on(89):
        room = run(rounded, Product(x, packed(name, 1, 2048), Epilogue(BF16), a_format=format))
    values, facts = room[: 2 * x.numel()].view(BF16).view(x.shape), room[2 * x.numel() :].view(torch.float32)
    fits = ~(wanted.abs() < 2**-126) | (wanted == 0)  # bfloat16's subnormals hold too few bits.
    assert fits.float().mean() > 0.95
    assert_equal(values.float()[fits], wanted[fits])
    if name == "nvfp4":
        assert_equal(facts[::4], q.global_scale[:, 0] * 2048)


def every_mixed_kernel():
    """Without a card, each tile is tried in one format."""
    for (row, tile), (column, name) in product(enumerate(mixed.TILES), enumerate(MAIN_FORMATS)):
        marks = [] if row % 3 == column else slow_on_the_host
        yield pytest.param(name, tile, marks=marks, id=f"{name}-{tile.tokens}-{DEVICE}")


@pytest.mark.parametrize("name, tile", list(every_mixed_kernel()))
@settings(max_examples=EXAMPLES)
@given(data=st.data())
def test_mixed_products(name, tile, data):
    depths = [64, 576, 2880] if DEVICE == "cuda" else [64, 320]
    p = data.draw(products([(None, name), (name, name)], [BF16, torch.float32], depths, bias_by_row=True))
    with as_on(90):
        assert_product(run(mixed.KERNEL.run, p._replace(settings=tile)), expected(p))


@pytest.mark.parametrize("splits", [1, 3, 8], ids=lambda splits: f"{splits}-{DEVICE}")
def test_mixed_products_over_laps_of_the_ring_and_with_the_depth_split(splits):
    p = Product(varied(19, 1600, dtype=BF16), packed("mxfp8", 130, 1600), Epilogue(BF16, varied(130)))
    with as_on(90), mock.patch.object(_compat, "reserved_processors", lambda: 0):
        assert_product(run(mixed.KERNEL.run, p._replace(settings=mixed.TILES[0]._replace(splits=splits))), expected(p))


@pytest.mark.parametrize("kernel", [decode.KERNEL, mixed.KERNEL, matmul.FP8_KERNEL], ids=lambda k: f"{k.name}-{DEVICE}")
@pytest.mark.slow_without_a_card
def test_a_prepared_product_keeps_no_tensor_alive_and_reads_new_ones(kernel):
    def example():
        offsets = torch.tensor([torch.randint(9, ()), 9], dtype=torch.int32)
        return Product(varied(9, 64, dtype=BF16), packed("mxfp4", 2, 8, 64), Epilogue(BF16), offsets, a_format=MXFP8)

    first, second = tree_map_only(torch.Tensor, lambda tensor: tensor.to(DEVICE), example()), example()
    with as_on(90):
        repeat = kernel.prepare(first)
        tensors = [weakref.ref(tensor) for tensor in (first.a, first.b.data, first.b.scale, first.offsets)]
        del first
        gc.collect()
        assert all(tensor() is None for tensor in tensors)
        assert_product(run(repeat, second.a, *second.b[:3], None, second.offsets, None), expected(second))


@pytest.mark.parametrize("reserved", [0, 12, 131, 500])
@pytest.mark.parametrize("rows, activations", [(32, None), (4096, None), (4096, MXFP8)])
def test_reserved_processors_are_left_free(rows, activations, reserved):
    launched = []
    x, b = torch.empty(rows, 4096, dtype=BF16, device="meta"), empty_packed("mxfp8", 8192, 4096)
    p, kernel = Product(x, b, Epilogue(BF16), a_format=activations), matmul.FP8_KERNEL if activations else mixed.KERNEL

    def launcher(program, device):
        resident = dict(program.macros).get("RESIDENT", 1)
        return lambda geometry, _: program.is_specific and launched.append(geometry.grid[0] / resident)

    with posing_as("sm_90", "meta"), mock.patch.object(programs, "launcher", launcher):
        repeat = kernel.prepare(p)  # Before the carve-out is set, as a cached plan would be.
        with mock.patch.object(driver, "tensor_map", lambda *_: b""):
            torch._C._set_sm_carveout_experimental(reserved)
            try:
                repeat(x, b.data, b.scale, None, None, None, None)
            finally:
                torch._C._set_sm_carveout_experimental(None)
    free = max(132 - reserved, 2)
    assert launched and all(free / 4 <= processors <= free for processors in launched)


@needs_hopper
@pytest.mark.parametrize("tile", mixed.TILES, ids=lambda tile: f"cuda-{tile.tokens}")
def test_mixed_products_of_integers_are_exact_every_time(tile):
    x, w = (
        torch.randint(-4, 5, (512, 8192), device="cuda").bfloat16(),
        torch.randint(-4, 5, (4096, 8192), device="cuda"),
    )
    b = Packed(*reference.quantize(w.float(), MXFP4, "even", None), None, MXFP4, 8192)
    wanted = (x.double() @ w.double().T).float()
    for splits in (1, 4) * 10:
        assert torch.equal(
            mixed.KERNEL.run(Product(x, b, Epilogue(torch.float32), settings=tile._replace(splits=splits))), wanted
        )


@needs_hopper
@pytest.mark.parametrize("in_fp8", [True, False], ids=["cuda-fp8", "cuda-bf16"])
def test_expanded_products_of_integers_are_exact_every_time(in_fp8):
    x, w = (torch.randint(-1, 2, (4096, 8192), device="cuda").bfloat16() for _ in range(2))
    b = Packed(*reference.quantize(w, MXFP4, "even", None), None, MXFP4, 8192)
    wanted, kernel = (x.double() @ w.double().T).half(), matmul.FP8_KERNEL if in_fp8 else matmul.EXACT_KERNEL
    for _ in range(20):
        assert torch.equal(kernel.run(Product(x, b, Epilogue(torch.float16), a_format=MXFP4)), wanted)
