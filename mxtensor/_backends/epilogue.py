"""The `finish` operation: what a vendor's product leaves undone, in float32 and with one narrowing."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from mxtensor._backends.examples import Arguments, example_for, sample, sample_offsets
from mxtensor._backends.interface import EVERYTHING, Kernel, Problem


class Epilogue(NamedTuple):
    """`alpha * sums * row_scale * column_scale + beta * bias`, and zero in rows past the last offset.

    `sums` is contiguous, float32 or bfloat16, with a multiple of 8 columns, and may be overwritten.
    The scales are NVFP4's global ones, so both or neither are given.
    """

    sums: Tensor
    out_dtype: torch.dtype
    row_scale: Tensor | None = None  # (rows, 1)
    column_scale: Tensor | None = None  # (columns, 1), or (groups, columns, 1) with offsets
    bias: Tensor | None = None
    offsets: Tensor | None = None
    alpha: float = 1.0
    beta: float = 1.0

    @property
    def changes_values(self) -> bool:
        return self.row_scale is not None or self.bias is not None or self.alpha != 1


def group_of_each(count: int, ends: Tensor) -> Tensor:
    """The group of each of `count` positions; `len(ends)` for those past the last end."""
    return torch.searchsorted(ends, torch.arange(count, dtype=ends.dtype, device=ends.device), right=True)


def finish(e: Epilogue) -> Tensor:
    values = e.sums.float() if e.changes_values else e.sums
    groups = None if e.offsets is None else group_of_each(len(values), e.offsets)
    if e.row_scale is not None and e.column_scale is not None:
        columns = e.column_scale[..., 0]
        columns = columns if groups is None else columns[groups.clamp(max=len(columns) - 1)]
        # The smaller factor first: then nothing overflows unless the result does.
        values.mul_(torch.minimum(e.row_scale, columns)).mul_(torch.maximum(e.row_scale, columns))
    if e.alpha != 1:
        values *= e.alpha
    if e.bias is not None:
        values.add_(e.bias, alpha=e.beta)
    if groups is not None and e.offsets is not None:
        values.masked_fill_((groups == len(e.offsets))[:, None], 0)
    return values.to(e.out_dtype)


@example_for("finish")
def _example(problem: Problem) -> Arguments:
    rows, columns, groups = problem.rows, problem.columns, problem.groups
    assert problem.format is not None and problem.out_dtype is not None
    stack = () if groups is None else (groups,)
    bias = sample(columns, dtype=problem.out_dtype) if problem.has_bias else None
    offsets = None if groups is None else sample_offsets(rows, groups)
    e = Epilogue(sample(rows, columns, dtype=problem.dtype), problem.out_dtype, bias=bias, offsets=offsets)
    if problem.format.has_global_scale:
        e = e._replace(row_scale=sample(rows, 1).abs(), column_scale=sample(*stack, columns, 1).abs())
    return (e,)


REFERENCE = Kernel("reference.finish", "finish", EVERYTHING, lambda problem: None, finish)
