"""Every backend gives the reference's bytes, and decodes them to the reference's values."""

import pytest
import torch

import mxtensor as mx
from mxtensor._layouts import SWIZZLED, pack_codes, swizzle_scales
from mxtensor._ops import casts
from mxtensor._tensor import from_parts
from tests.support.backends import each_backend, has_casts
from tests.support.numerics import (
    DTYPES,
    FORMATS,
    MAIN_FORMATS,
    RULES,
    assert_equal,
    assert_same_bytes,
    exact,
    poisoned,
    reference_quantize,
    relative_error,
    varied,
)
from tests.support.patterns import every_pattern, near_fp4_ties

backend = each_backend(has_casts)


def round_trip(backend, x, format, **options):
    """Checks both directions against the reference, and returns the decoded values."""
    expected = reference_quantize(x, format, **options)
    with backend.active():
        q = mx.quantize(x.to(backend.device), format, **options)
        decoded = q.dequantize().cpu()
    assert_same_bytes(q, expected)
    assert_equal(decoded, exact(expected).to(x.dtype))
    return decoded


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("format", FORMATS)
def test_each_rule_along_either_axis(backend, format, rule):
    x = varied(37, 70)
    along_rows = round_trip(backend, x, format, scale_rule=rule)
    along_columns = round_trip(backend, x.t().contiguous(), format, scale_rule=rule, axis=0)
    assert_equal(along_columns.t(), along_rows)
    assert 0 < relative_error(along_rows, x) < 0.25


@pytest.mark.parametrize("format", FORMATS)
def test_every_tie_and_its_neighbours(backend, format):
    element = mx.Format.named(format).element
    grid = torch.tensor(sorted({v for v in element.values if abs(v) <= element.max}))
    ties = (grid[1:] + grid[:-1]) / 2
    values = torch.cat([grid, ties, ties.nextafter(grid[1:]), ties.nextafter(grid[:-1]), torch.tensor([-0.0])])
    x = torch.nn.functional.pad(values, (0, -len(values) % 15)).view(-1, 15)
    x = torch.cat([x, torch.full((len(x), 1), element.max)], 1)  # This fixes every scale at 1.
    round_trip(backend, x, format, **({"global_scale": 1.0} if format == "nvfp4" else {}))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_the_whole_range_of_each_dtype(backend, format, dtype):
    patterns = torch.arange(-(2**15), 2**15, 7 if backend.interpreted else 1).to(torch.int16)
    if dtype == torch.float32:
        x = (patterns.int() << 16 | torch.randint(2**16, patterns.shape).int()).view(dtype)
    else:
        x = patterns.view(dtype)
    x = x[: len(x) // 128 * 128].view(-1, 128)
    decoded = round_trip(backend, x, format, **({"global_scale": "row"} if format == "nvfp4" else {}))
    assert decoded[x.isfinite().all(1)].isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("format", [*MAIN_FORMATS, "mxfp8_e5m2"])
def test_every_pattern_under_every_scale(backend, format, dtype):
    """All of them on a GPU, whose conversions nothing else can run; a sample elsewhere."""
    x = every_pattern(dtype, 1 if backend.device == "cuda" else 331)
    options = {"global_scale": "row"} if format == "nvfp4" else {}
    expected = reference_quantize(x, format, **options)
    for source in (x, x.t().contiguous().t()):
        with backend.active():
            assert_same_bytes(mx.quantize(source.to(backend.device), format, **options), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nvfp4_divides_exactly_beside_every_tie(backend, dtype):
    x, global_scale = near_fp4_ties(dtype, 2**18 if backend.device == "cuda" else 256)
    with backend.active():
        q = mx.quantize(x.to(backend.device), "nvfp4", global_scale=global_scale.to(backend.device))
    assert_same_bytes(q, reference_quantize(x, "nvfp4", global_scale=global_scale))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_every_code_decodes_under_every_kind_of_scale(backend, format, dtype):
    format = mx.Format.named(format)
    codes = (torch.arange(256) % 2**format.element.bits).to(torch.uint8)
    scales = torch.tensor([0, 1, 7, 8, 56, 100, 126, 127, 128, 140, 200, 254, 255], dtype=torch.uint8)
    data = pack_codes(codes, format.element.bits).repeat(len(scales), 1)
    q = from_parts(data, scales[:, None].repeat(1, 256 // format.block), 0.3, format)
    with backend.active():
        decoded = q.to(backend.device).dequantize(dtype)
    assert_equal(decoded, exact(q).to(dtype))


SOURCES = {
    "vector": lambda: (varied(300), 0),
    "one value": lambda: (varied(1, 1), 1),
    "one column": lambda: (varied(5, 1), 1),
    "gpt-oss width": lambda: (varied(3, 2880, dtype=torch.bfloat16), 1),
    "no rows": lambda: (varied(0, 64), 1),
    "no columns": lambda: (varied(4, 0), 1),
    "steps": lambda: (varied(20, 140, dtype=torch.float16)[1::2, 3::3], 1),
    "transposed": lambda: (varied(300, 45, dtype=torch.bfloat16).t(), 1),
    "expanded": lambda: (varied(1, 9, 40).expand(3, 9, 40), 2),
    "expanded along blocks": lambda: (varied(9, 1).expand(9, 40), 1),
    "experts, inputs first": lambda: (varied(3, 50, 41, dtype=torch.float16), 1),
    "first of four": lambda: (varied(33, 2, 3, 5).permute(0, 3, 1, 2), 0),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("format", ["mxfp8", "mxfp6_e2m3", "nvfp4"])
def test_any_shape_and_stride(backend, format, source):
    x, axis = SOURCES[source]()
    assert round_trip(backend, x, format, axis=axis).shape == x.shape


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_decode_to_zeros_under_finite_scales(backend, format):
    x = varied(3, 4, 64)
    x[0], x[1, 2], x[2, 0, :32] = 0, 0, 0
    assert (round_trip(backend, x, format)[x == 0] == 0).all()
    q = reference_quantize(x, format)
    assert q.scale.float().isfinite().all()
    assert q.global_scale is None or (q.global_scale.isfinite() & (q.global_scale > 0)).all()


@pytest.mark.parametrize("format", FORMATS)
def test_blocks_near_the_smallest_float_keep_their_values(backend, format):
    x = (torch.rand(4, 64) + 1) * 1e-38
    assert relative_error(round_trip(backend, x, format), x) < 0.2


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_blocks_near_the_largest_float_stay_finite(backend, format, dtype):
    x = (torch.linspace(-1, 1, 64).double() * torch.finfo(dtype).max).to(dtype)
    for rule in ("even", "ceil"):
        assert relative_error(round_trip(backend, x, format, scale_rule=rule), x) < 0.2


def test_a_given_global_scale_cannot_round_past_the_largest_float(backend):
    x = torch.full((16,), 65504.0, dtype=torch.float16)
    assert relative_error(round_trip(backend, x, "nvfp4", global_scale=100.0), x) < 0.1


def test_nvfp4_keeps_a_block_1e5_times_smaller_than_another(backend):
    x = torch.rand(2, 16) + 1
    x[1] *= 1e-5
    assert relative_error(round_trip(backend, x, "nvfp4")[1], x[1]) < 0.2


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("format", MAIN_FORMATS)
def test_a_non_finite_value_spoils_only_its_block(backend, format, bad):
    x, block = varied(3, 96), mx.Format.named(format).block
    x[1, 40] = 0
    expected = exact(reference_quantize(x, format)).float()
    expected[1, 32 : 32 + block] = torch.nan
    x[1, 40] = bad
    assert_equal(round_trip(backend, x, format), expected)


@pytest.mark.parametrize("byte", [0x7F, 0xFF])
@pytest.mark.parametrize("format", FORMATS)
def test_padding_never_reaches_decoded_values(backend, format, byte):
    q = reference_quantize(varied(5, 70), format)
    with backend.active():
        decoded = poisoned(q.to(backend.device), byte).dequantize()
    assert_equal(decoded, exact(q).float())


@pytest.fixture
def dirty_memory():
    """Makes torch.empty fill what it returns with 0xFF or NaN, so that unwritten bytes show."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("shape", [(130, 70), (2, 5, 2880)], ids=str)
@pytest.mark.parametrize("format", MAIN_FORMATS)
def test_swizzled_scales_come_with_their_padding_written(backend, format, shape, dirty_memory):
    x = varied(*shape, dtype=torch.bfloat16)
    expected = reference_quantize(x, format).to(backend.device)
    with backend.active():
        packed = casts.pack(
            x.to(backend.device), expected.format, expected._spec.scale_rule, expected._global_scale, SWIZZLED
        )
    assert_equal(packed.data, expected._data)
    assert_equal(packed.scale, swizzle_scales(expected._scale))
