"""Training's GPU kernels, and the examples on which each is checked before its first use."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from mxtensor._backends import triton
from mxtensor._backends.examples import example_for, sample, sample_offsets
from mxtensor._backends.interface import BYTE_SCALED, Kernel, Problem
from mxtensor._backends.native import matmul
from mxtensor._backends.vendor.grouped import CONTRACTION_ACCEPTS, contraction_declines, grouped_contraction
from mxtensor._formats import Format
from mxtensor._layouts import Packed
from mxtensor.training._kernels import reference
from mxtensor.training._kernels.interface import DualCast, OuterProduct, group_alignment


def _vendor_outer_product(p: OuterProduct) -> Tensor:
    block = p.a.format.block
    if p.align != block:
        raise ValueError(f"on this card groups are aligned to {block} values, not to {p.align}; cast them again here")
    sizes = p.offsets.diff(prepend=p.offsets.new_zeros(1))
    ends = ((sizes + (block - 1)) // block * block).cumsum(0, dtype=torch.int32)
    a, b = (columns._replace(length=columns.scale.shape[1] * block) for columns in (p.a, p.b))
    return grouped_contraction(a, b, ends)


def _native_outer_product(p: OuterProduct, in_fp8: bool) -> Tensor:
    return matmul.grouped_contraction(p.problem(), p.a, p.b, p.offsets, p.align, in_fp8)


def _deferred(module: str, function: str) -> Callable[[Any], Any]:
    """Triton is imported when its first kernel runs."""
    return triton.replayed(lambda job: getattr(import_module(f"{__package__}.{module}"), function)(job))


def _example_cast(problem: Problem, x: Tensor, format: Format) -> DualCast:
    offsets = None if problem.groups is None else sample_offsets(len(x), problem.groups)
    cast = DualCast(
        *(x, offsets, None, None, None, format, problem.rule or format.default_rule),
        *(True, True, False, False, format.block if offsets is None else group_alignment(format, problem.device)),
    )
    if not format.has_global_scale:
        return cast
    column_global = 0.01 + sample(cast.groups, 1, 1).abs() / 100
    return cast._replace(row_global=torch.full((len(x), 1), 0.01, dtype=torch.float32), column_global=column_global)


@example_for("dual_cast")
def _dual_cast_example(problem: Problem) -> tuple[DualCast]:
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


@example_for("outer_product")
def _outer_product_example(problem: Problem) -> tuple[OuterProduct]:
    operands = []
    for width, format in ((problem.rows, problem.a_format), (problem.columns, problem.format)):
        assert format is not None
        cast = _example_cast(problem, sample(problem.depth, width), format)
        operands.append(Packed(*reference.dual_cast(cast)[2:], cast.column_global, format, problem.depth))
    assert cast.offsets is not None and problem.out_dtype is not None
    return (OuterProduct(operands[0], operands[1], cast.offsets, cast.align, problem.out_dtype),)


KERNELS = (
    Kernel(
        "native.fp8_outer_product",
        "outer_product",
        matmul.FITS_E4M3,
        matmul.fp8_declines,
        partial(_native_outer_product, in_fp8=True),
    ),
    Kernel(
        "native.outer_product",
        "outer_product",
        matmul.CANONICAL_DECODED,
        matmul.exact_declines,
        partial(_native_outer_product, in_fp8=False),
    ),
    Kernel("vendor.outer_product", "outer_product", CONTRACTION_ACCEPTS, contraction_declines, _vendor_outer_product),
    Kernel("triton.dual_cast", "dual_cast", BYTE_SCALED, triton.declines, _deferred("triton_cast", "dual_cast")),
    Kernel(
        "triton.outer_product",
        "outer_product",
        BYTE_SCALED,
        triton.declines,
        _deferred("triton_outer", "outer_product"),
    ),
)
