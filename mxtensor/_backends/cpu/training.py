"""Training's C++ kernels."""

from __future__ import annotations

import torch
from torch import Tensor

from mxtensor._backends.cpu import core
from mxtensor._backends.cpu.core import RULE_CODES, dense_fields, packed_fields
from mxtensor._backends.interface import address
from mxtensor._backends.training import DualCast, OuterProduct, Parts
from mxtensor._layouts import Packed


def _column_fields(columns: Packed) -> core.Fields:
    """Every column of a group has that group's global scale."""
    *fields, _ = packed_fields(columns)
    return (*fields, 0)


def dual_cast(cast: DualCast) -> Parts:
    outputs = cast.empty_outputs()
    rows, length = cast.x.shape[-2:]
    if cast.offsets is not None and 0 in (cast.groups, rows):
        cast = cast.without_groups(outputs)
    by_row = packed_fields(Packed(*outputs[:2], cast.row_global, cast.format, length))
    by_column = _column_fields(Packed(*outputs[2:], cast.column_global, cast.format, rows))
    arguments = core.DUAL_CAST.pack(
        *(torch.get_num_threads(), cast.groups, rows, length, address(cast.offsets), cast.align),
        *(RULE_CODES[cast.rule], cast.square, cast.hadamard, address(cast.seeds)),
        *dense_fields(cast.x),
        *(by_row if cast.by_row else (by_row[0], *core.NO_PACKED[1:])),
        *(by_column if cast.by_column else core.NO_PACKED),
    )
    core.loaded().call("mx_dual_cast", arguments)
    return outputs


def outer_product(p: OuterProduct) -> Tensor:
    out = p.empty_output()
    if out.numel():
        arguments = core.OUTER_PRODUCT.pack(
            *(torch.get_num_threads(), *out.shape, p.offsets.data_ptr(), p.align),
            *(*_column_fields(p.a), *_column_fields(p.b), *dense_fields(out)),
        )
        core.loaded().call("mx_outer_product", arguments)
    return out
