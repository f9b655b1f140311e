"""What turns a product's sums into its results. Every backend is handed this one record."""

from typing import NamedTuple

import torch
from torch import Tensor


class Epilogue(NamedTuple):
    """`alpha * sums * row_scale * column_scale + beta * bias`, in float32 or wider, narrowed once to `out_dtype`.

    `bias` has a float dtype and broadcasts to the result; a kernel gets None where `beta` is zero. The scales are
    outer scales that are not yet in the sums. A `Product` comes without them, and its kernel adds those it left out.
    """

    out_dtype: torch.dtype
    bias: Tensor | None = None
    alpha: float = 1.0
    beta: float = 1.0
    row_scale: Tensor | None = None  # (rows, 1)
    column_scale: Tensor | None = None  # (columns, 1), or (groups, columns, 1) with offsets

    @property
    def is_scaled(self) -> bool:
        return self.row_scale is not None or self.column_scale is not None

    @property
    def changes_values(self) -> bool:
        return self.is_scaled or self.bias is not None or self.alpha != 1


def group_of_each(count: int, ends: Tensor) -> Tensor:
    """The group of each of `count` positions; `len(ends)` for those past the last end."""
    return torch.searchsorted(ends, torch.arange(count, dtype=ends.dtype, device=ends.device), right=True)


def finish(sums: Tensor, e: Epilogue, offsets: Tensor | None = None) -> Tensor:
    """The definition. It takes both scales or neither, may overwrite `sums`, and zeroes rows past the last offset."""
    values = sums.to(torch.promote_types(sums.dtype, torch.float32)) if e.changes_values else sums
    groups = None if offsets is None else group_of_each(len(values), offsets)
    if e.row_scale is not None and e.column_scale is not None:
        columns = e.column_scale[..., 0]
        columns = columns if groups is None else columns[groups.clamp(max=len(columns) - 1)]
        # The smaller factor first: then nothing overflows unless the result does.
        values.mul_(torch.minimum(e.row_scale, columns)).mul_(torch.maximum(e.row_scale, columns))
    if e.alpha != 1:
        values *= e.alpha
    if e.bias is not None:
        values.add_(e.bias, alpha=e.beta)
    if groups is not None and offsets is not None:
        values.masked_fill_((groups == len(offsets))[:, None], 0)
    return values.to(e.out_dtype)
