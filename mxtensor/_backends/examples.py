"""Small seeded arguments for each operation, on which a GPU kernel is compared with the reference."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mxtensor._backends import reference
from mxtensor._backends.interface import BIAS_BY_ROW, OUTER_SCALES, Epilogue, Problem, Product
from mxtensor._backends.nonlinearity import Activation, Gating, Nonlinearity
from mxtensor._backends.training import DualCast, Gated, OuterProduct, Part, group_alignment
from mxtensor._formats import Format
from mxtensor._layouts import Packed

Arguments = tuple[Any, ...]
HARD_ROWS = 256


def sample(*shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """Values whose size changes along every axis, so that a misplaced scale shows. torch's own seed is left alone."""
    generator = torch.Generator().manual_seed(sum(shape))
    values = torch.randn(shape, generator=generator, dtype=torch.float32)
    for dim, size in enumerate(shape):
        runs = torch.rand(size // 16 + 1, generator=generator, dtype=torch.float32).repeat_interleave(16)[:size]
        exponents = 2 * (runs + torch.rand(size, generator=generator, dtype=torch.float32) - 1)
        values *= exponents.exp2().view(size, *[1] * (len(shape) - dim - 1))
    return values.to(dtype or torch.float32)


def _global_scale(x: Tensor, format: Format) -> Tensor | None:
    return reference.global_scale_for(reference.row_maxima(x), format=format) if format.has_outer_scale else None


def sample_packed(format: Format, *shape: int) -> Packed:
    return _packed(sample(*shape), format)


def _packed(x: Tensor, format: Format) -> Packed:
    global_scale = _global_scale(x, format)
    return Packed(*reference.quantize(x, format, format.default_rule, global_scale), global_scale, format, x.shape[-1])


def sample_offsets(rows: int, groups: int) -> Tensor:
    """Uneven groups. Where there is room, the first and the third are empty, and the last row is in none."""
    used = rows - (rows > 2)
    ends = [used * (group + 1) ** 2 // groups**2 for group in range(groups)]
    if groups > 1:
        ends[0] = 0
    if groups > 3:
        ends[1] = ends[2]
    return torch.tensor(ends, dtype=torch.int32)


def _cast_input(problem: Problem) -> Tensor:
    """With a block of zeros, a NaN and an infinity."""
    x = sample(problem.rows, problem.depth, dtype=problem.dtype)
    if problem.rows > 3:
        x[0, :32], x[1, -1:], x[2, :1] = 0, torch.nan, torch.inf
    return x.T.contiguous().T if problem.across else x


def _quantize(problem: Problem) -> Arguments:
    format = problem.format
    assert format is not None
    x = _cast_input(problem)
    return x, format, problem.rule or format.default_rule, _global_scale(x, format), problem.layout


def _row_maxima(problem: Problem) -> Arguments:
    return (_cast_input(problem),)


def _dequantize(problem: Problem) -> Arguments:
    assert problem.format is not None
    return sample_packed(problem.format, problem.rows, problem.depth), problem.dtype


def _product(problem: Problem) -> Arguments:
    rows, columns, depth, groups = problem.rows, problem.columns, problem.depth, problem.groups
    assert problem.format is not None and problem.out_dtype is not None
    stack = () if groups is None else (groups,)
    x = sample(rows, depth, dtype=problem.dtype)
    weights = sample(*stack, *((depth, columns) if problem.across else (columns, depth)))
    if problem.a_format is not None and not problem.across and rows > 2 * HARD_ROWS and depth > 32:
        # E4M3 under one scale a row loses all that matters in these rows, so a kernel's exact route runs too.
        x /= 16
        x[-HARD_ROWS:, :32] = 2.0**15
        weights[..., :32] = 0
    a = x if problem.dtype is not None or problem.a_format is None else _packed(x, problem.a_format)
    b = _packed(weights, problem.format)
    bias_shape = (rows, columns) if BIAS_BY_ROW in problem.options else (columns,)
    bias = sample(*bias_shape, dtype=problem.out_dtype) * depth**0.5 if problem.has_bias else None
    offsets = None if groups is None else sample_offsets(rows, groups)
    b = b.arranged(problem.layout)
    return (Product(a, b, Epilogue(problem.out_dtype, bias), offsets, problem.across, problem.a_format),)


def _finish(problem: Problem) -> Arguments:
    rows, columns, groups = problem.rows, problem.columns, problem.groups
    assert problem.out_dtype is not None
    stack = () if groups is None else (groups,)
    e = Epilogue(problem.out_dtype, sample(columns, dtype=problem.out_dtype) if problem.has_bias else None)
    if OUTER_SCALES in problem.options:
        e = e._replace(row_scale=sample(rows, 1).abs(), column_scale=sample(*stack, columns, 1).abs())
    return sample(rows, columns, dtype=problem.dtype), e, None if groups is None else sample_offsets(rows, groups)


def _example_cast(problem: Problem, x: Tensor, format: Format) -> DualCast:
    offsets = None if problem.groups is None else sample_offsets(len(x), problem.groups)
    cast = DualCast(
        *(x, offsets, None, None, None, format, problem.rule or format.default_rule),
        *(True, True, False, False, format.block if offsets is None else group_alignment(format, problem.device)),
    )
    if not format.has_outer_scale:
        return cast
    column_global = 0.01 + sample(cast.groups, 1, 1).abs() / 100
    return cast._replace(row_global=torch.full((len(x), 1), 0.01, dtype=torch.float32), column_global=column_global)


def _dual_cast(problem: Problem) -> tuple[DualCast]:
    assert problem.format is not None
    x = sample(problem.rows, problem.depth, dtype=problem.dtype)
    x[1:2, -1:], x[2:3, :1] = torch.nan, torch.inf
    cast = _example_cast(problem, x.T.contiguous().T if problem.across else x, problem.format)
    options = problem.options
    return (
        cast._replace(
            row_global=None if "no rows" in options else cast.row_global,
            column_global=None if "no columns" in options else cast.column_global,
            seeds=torch.tensor([1, 2**31 - 2], dtype=torch.int32) if "stochastic" in options else None,
            by_row="no rows" not in options,
            by_column="no columns" not in options,
            square="square" in options,
            hadamard="hadamard" in options,
        ),
    )


def _gated_cast(problem: Problem) -> tuple[DualCast]:
    (cast,) = _dual_cast(problem)
    *_, part, activation = problem.options
    nonlinearity = Nonlinearity(Gating.SEPARATE, int(Activation[activation]), 1.702, 2.5)
    values = sample(2, problem.rows, problem.depth)
    # Far out on an activation's tail, even the sign of a result that rounds to zero is a matter of method.
    gate, grad = (3 * values[0].sin()).to(cast.x.dtype), values[1].to(cast.x.dtype)
    gated = Gated(gate, cast.x, None if Part[part] is Part.VALUES else grad, int(Part[part]), nonlinearity)
    return (cast._replace(x=gated.stand_in(), gated=gated),)


def _outer_product(problem: Problem) -> tuple[OuterProduct]:
    operands = []
    for width, format in ((problem.rows, problem.a_format), (problem.columns, problem.format)):
        assert format is not None
        cast = _example_cast(problem, sample(problem.depth, width), format)
        operands.append(Packed(*reference.dual_cast(cast)[2:], cast.column_global, format, problem.depth))
    assert cast.offsets is not None and problem.out_dtype is not None
    return (OuterProduct(operands[0], operands[1], cast.offsets, cast.align, problem.out_dtype),)


# Each gives the arguments of `Kernel.run`, on the CPU.
MAKERS: dict[str, Callable[[Problem], Arguments]] = {
    "quantize": _quantize,
    "row_maxima": _row_maxima,
    "dequantize": _dequantize,
    "product": _product,
    "finish": _finish,
    "dual_cast": _dual_cast,
    "gated_cast": _gated_cast,
    "outer_product": _outer_product,
    "row_hashes": _row_maxima,
}
