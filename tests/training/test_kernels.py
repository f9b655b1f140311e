"""Holds each backend's dual cast to the reference's bytes, and the reference to `mxtensor.quantize`."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mxtensor as mx
from mxtensor._backends import reference as core_reference
from mxtensor._backends.reference import training as reference
from mxtensor._formats import FORMATS
from mxtensor._layouts import Packed
from mxtensor._ops import training as ops
from mxtensor.training import Recipe, _operands
from tests.support.backends import each_backend, has_casts
from tests.support.numerics import DTYPES, RULES, assert_equal, assert_product, varied
from tests.support.patterns import every_pattern
from tests.training.support import ends_of

TRAINING_FORMATS = ("mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4")

backend = each_backend(has_casts)


def cast_arguments(x, format, rule=None, offsets=None, seeded=False, square=False, hadamard=False, align=16):
    groups = len(offsets) if offsets is not None else len(x) if x.dim() == 3 else 1
    row_global = column_global = None
    if format == "nvfp4":
        row_global = torch.full((*x.shape[:-1], 1), 0.02) * (1 if square else 1 + torch.rand(*x.shape[:-1], 1))
        column_global = torch.full((groups, 1, 1), 0.02) * (1 if square else 1 + torch.rand(groups, 1, 1))
    seeds = torch.randint(2**31 - 1, (2,), dtype=torch.int32) if seeded else None
    rule = rule or FORMATS[format].default_rule
    return [x, offsets, row_global, column_global, seeds, format, rule, True, True, square, hadamard, align]


def on(device, arguments):
    return [each.to(device) if isinstance(each, torch.Tensor) else each for each in arguments]


def reference_cast(arguments):
    with mx.use_backends("reference"):
        return ops.dual_cast(*arguments)


def assert_reference_bytes(backend, arguments):
    expected = reference_cast(arguments)
    with backend.active():
        actual = ops.dual_cast(*on(backend.device, arguments))
    for ours, theirs in zip(actual, expected, strict=True):
        assert_equal(ours, theirs)


def awkward(*shape, dtype=torch.float32):
    x = varied(*shape, dtype=dtype)
    x[..., 1, 2], x[..., -1, -1], x[..., 3, 20] = torch.nan, -torch.inf, torch.finfo(dtype).max / 4
    x[..., 16:32, :] = 0
    x[..., 35, :] *= torch.finfo(dtype).tiny
    return x


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("format", TRAINING_FORMATS)
def test_each_group_is_quantized_alone_along_both_axes(format, rule):
    x, offsets = awkward(100, 40), ends_of([45, 0, 50])
    arguments = cast_arguments(x, format, rule, offsets)
    parts = reference_cast(arguments)
    row_global, column_global = arguments[2:4]
    by_row = mx.quantize(x, format, 1, rule, row_global)
    assert_equal(parts[0], by_row.qdata.view(torch.uint8))
    assert_equal(parts[1], by_row.scale.view(torch.uint8))
    values = reference.group_values(Packed(*parts[2:], column_global, FORMATS[format], 100), offsets, 16)
    assert list(values) == [0, 2]
    for group, (begin, end) in ((0, (0, 45)), (2, (45, 95))):
        scale = None if column_global is None else column_global[group]
        assert_equal(values[group][:, : end - begin], mx.quantize(x[begin:end], format, 0, rule, scale).dequantize().T)


CASES = {
    "matrix": ((50, 70), {}),
    "stack": ((2, 40, 33), {}),
    "square": ((2, 40, 70), {"square": True}),
    "groups": ((90, 40), {"offsets": [33, 0, 7, 48]}),
    "whole blocks": ((90, 40), {"offsets": [0, 7, 70], "align": None}),
    "gradient": ((90, 40), {"offsets": [5, 0, 70], "hadamard": True, "seeded": True}),
    "stack of gradients": ((2, 37, 40), {"hadamard": True, "seeded": True}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("format", TRAINING_FORMATS)
def test_backends_give_the_reference_bytes(backend, format, case):
    shape, options = CASES[case]
    index = list(CASES).index(case) + TRAINING_FORMATS.index(format)
    if "offsets" in options:
        align = options.get("align", 16) or FORMATS[format].block
        options = options | {"offsets": ends_of(options["offsets"]), "align": align}
    x = awkward(*shape, dtype=DTYPES[index % 3])
    if index % 2:
        x = x.mT.contiguous().mT
    assert_reference_bytes(backend, cast_arguments(x, format, RULES[index % 4], **options))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("format", TRAINING_FORMATS)
def test_every_pattern_in_both_directions(backend, format, dtype):
    """All of them on a GPU, whose conversions nothing else can run; a sample elsewhere."""
    x = every_pattern(dtype, 1 if backend.device == "cuda" else 631)
    assert_reference_bytes(backend, cast_arguments(x, format))
    if not backend.interpreted or (format, dtype) == ("mxfp8", torch.bfloat16):
        assert_reference_bytes(backend, cast_arguments(x.T.contiguous(), format, offsets=ends_of([32, 0, 160, 41])))


@pytest.mark.parametrize("by_row", [True, False])
def test_one_output_alone_has_the_same_bytes(backend, by_row):
    arguments = cast_arguments(varied(70, 40), "nvfp4", offsets=ends_of([20, 45]), seeded=True, hadamard=True)
    both = reference_cast(arguments)
    arguments[7:9] = by_row, not by_row
    with backend.active():
        parts = ops.dual_cast(*on(backend.device, arguments))
    for index, part in enumerate(parts):
        assert_equal(part, both[index] if (index < 2) == by_row else both[index][:0])


@settings(max_examples=25)
@given(
    sizes=st.lists(st.integers(0, 150), max_size=4),
    spare=st.integers(0, 40),
    width=st.sampled_from([0, 1, 17, 64, 300]),
    format=st.sampled_from(TRAINING_FORMATS),
    four_bit_measures=st.booleans(),
)
def test_any_grouping(backend, sizes, spare, width, format, four_bit_measures):
    if backend.interpreted:
        sizes, width = [size // 4 for size in sizes[:2]], min(width, 17)
    x = varied(sum(sizes) + spare, 2 * width)[:, ::2]
    options = {"seeded": four_bit_measures, "hadamard": four_bit_measures}
    assert_reference_bytes(backend, cast_arguments(x, format, offsets=ends_of(sizes), **options))


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_square_blocks_give_both_directions_the_same_values(format):
    rows, columns = _operands.cast(varied(2, 40, 70), Recipe(format, square_blocks=True), True, True, is_weight=True)
    assert_equal(core_reference.dequantize(rows, torch.float32), core_reference.dequantize(columns, torch.float32).mT)
    block = rows.format.block
    assert (rows.scale[:, :block] == rows.scale[:, :1]).all()
    assert rows.scale.unique().numel() > 1


def test_the_transform_is_a_signed_hadamard_matrix():
    matrix = reference.hadamard(torch.eye(16))
    assert_equal(matrix.abs(), torch.full((16, 16), 0.25))
    assert_equal(matrix @ matrix.T, torch.eye(16))
    assert reference.hadamard(torch.ones(16)).abs().max() < 4  # Without the signs, a constant becomes one spike.


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_stochastic_rounding_has_no_bias(backend, format):
    # Every block holds these 16 values, down the columns too, so each is rounded thousands of times.
    values = torch.tensor([5.3, -4.4, 3.7, 2.2, -1.6, 1.1, 0.8, -0.6, 0.3, 0.1, -0.02, 2.9, -3.1, 1.3, 4.9, 0.0])
    which = (torch.arange(256)[:, None] + torch.arange(256)) % 16
    recipe = Recipe(format, stochastic_rounding=True)
    with backend.active():
        casts = _operands.cast(values[which].to(backend.device), recipe, True, True, is_gradient=True)
    errors = [core_reference.dequantize(each, torch.float32).cpu() - values[which] for each in casts]
    for error in errors:
        for index in range(16):
            samples = error[which == index].double()
            assert samples.mean().abs() <= 4.5 * samples.std() / len(samples) ** 0.5
        assert error[which == 1].std() > 0.05
    # The two outputs, and equal values near each other, draw independently.
    rows, columns = errors
    for other in (columns.T, rows.roll(16, 0), rows.roll(16, 1), rows.roll((1, -1), (0, 1))):
        assert torch.corrcoef(torch.stack((rows.flatten(), other.flatten())))[0, 1].abs() < 0.03


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("formats", "align"),
    [(("mxfp8", "mxfp8"), 16), (("mxfp8_e5m2", "mxfp8"), 32), (("mxfp4", "mxfp4"), 16), (("nvfp4", "nvfp4"), 16)],
)
def test_outer_product_matches_float64(backend, formats, align, dtype):
    sizes = [5, 0, 40, 70] if backend.interpreted else [5, 0, 40, 300]
    offsets, tokens = ends_of(sizes), sum(sizes) + 9
    arguments, values = [], []
    for width, format in zip((70, 37) if backend.interpreted else (600, 37), formats, strict=True):
        x = varied(tokens, width)
        x[-9:] = torch.nan
        cast = cast_arguments(x, format, offsets=offsets, align=align)
        arguments += [*reference_cast(cast)[2:], cast[3]]
        scales = [None] * 4 if cast[3] is None else cast[3]
        groups = zip(pairwise([0, *offsets.tolist()]), scales, strict=True)
        values.append([mx.quantize(x[i:j], format, 0, None, scale).dequantize().double() for (i, j), scale in groups])
    with backend.active():
        out = ops.outer_product(*on(backend.device, [*arguments, offsets]), *formats, tokens, align, dtype)
    assert out.dtype == dtype
    for actual, a, b in zip(out, *values, strict=True):
        assert_product(actual, a.T @ b)
    assert not out[1].any()


def test_a_nan_in_one_group_stays_out_of_the_group_that_shares_its_block(backend):
    x, offsets = varied(40, 20), ends_of([10, 30])
    x[10, 3] = torch.nan
    columns = [*reference_cast(cast_arguments(x, "mxfp8", offsets=offsets))[2:], None]
    with backend.active():
        arguments = on(backend.device, [*columns, *columns, offsets])
        out = ops.outer_product(*arguments, "mxfp8", "mxfp8", 40, 16, torch.float32).cpu()
    expected = torch.zeros(2, 20, 20, dtype=torch.bool)
    expected[1, 3, :] = expected[1, :, 3] = True
    assert_equal(out.isnan(), expected)


def test_operators_keep_torch_library_rules():
    offsets = ends_of([20, 0, 25])
    arguments = cast_arguments(varied(50, 40), "nvfp4", offsets=offsets, seeded=True, hadamard=True)
    columns = [*ops.dual_cast(*arguments)[2:], arguments[3]]
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(ops.dual_cast, arguments, test_utils=checks)
    outer = [*columns, *columns, offsets, "nvfp4", "nvfp4", 50, 16, torch.float32]
    torch.library.opcheck(ops.outer_product, outer, test_utils=checks)
    torch.library.opcheck(ops.plain_product, [varied(50, 8), varied(3, 8, 5), offsets], test_utils=checks)


def test_operators_refuse_parts_of_the_wrong_size():
    offsets = ends_of([20, 30])
    columns = [*reference_cast(cast_arguments(varied(50, 8), "mxfp8", offsets=offsets))[2:], None]
    with pytest.raises(ValueError, match="columns must be"):
        ops.outer_product(*columns, *columns, offsets, "mxfp8", "mxfp8", 500, 16, torch.float32)
    with pytest.raises(ValueError, match="past the 50"):
        ops.outer_product(*columns, *columns, offsets + 1, "mxfp8", "mxfp8", 50, 16, torch.float32)
    with pytest.raises(ValueError, match="global scale"):
        ops.dual_cast(varied(4, 4), None, None, None, None, "nvfp4", "even", True, True, False, False, 16)
