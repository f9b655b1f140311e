"""The C++ kernels."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from mxtensor._backends.cpu import core
from mxtensor._backends.cpu.core import NO_DENSE, NO_PACKED, RULE_CODES, TYPE_CODES, dense_fields, packed_fields
from mxtensor._backends.interface import Kernel, Problem, Product
from mxtensor._formats import Format
from mxtensor._layouts import Packed, empty_parts

CPU = torch.device("cpu")


def declines(problem: Problem) -> str | None:
    if problem.device.type != "cpu":
        return f"the tensors are on {problem.device}"
    if torch.float64 in (problem.dtype, problem.out_dtype):
        return "it sums in float32, and the operands are float64"
    loaded = core.load()
    return loaded if isinstance(loaded, str) else None


def as_stack(tensor: Tensor) -> Tensor:
    """(groups, rows, length), without a copy up to three dimensions."""
    shape = (1, 1, *tensor.shape)
    return tensor.reshape(math.prod(shape[:-2]), *shape[-2:])


def _cast(function: str, dense: Tensor, packed: Packed, rule: str = "floor") -> None:
    dense = as_stack(dense)
    global_scale = None if packed.global_scale is None else as_stack(packed.global_scale)
    packed = packed._replace(data=as_stack(packed.data), scale=as_stack(packed.scale), global_scale=global_scale)
    fields = (*dense.shape, RULE_CODES[rule], *dense_fields(dense), *packed_fields(packed))
    core.loaded().call(function, core.CAST.pack(torch.get_num_threads(), *fields))


def quantize(x: Tensor, format: Format, rule: str, global_scale: Tensor | None, layout: str) -> tuple[Tensor, Tensor]:
    packed = Packed(*empty_parts(format, x.shape[:-1], x.shape[-1], x.device), global_scale, format, x.shape[-1])
    _cast("mx_quantize", x, packed, rule)
    return packed.data, packed.arranged(layout).scale


def dequantize(packed: Packed, dtype: torch.dtype) -> Tensor:
    out = packed.data.new_empty((*packed.data.shape[:-1], packed.length), dtype=dtype)
    _cast("mx_dequantize", out, packed)
    return out


def row_maxima(x: Tensor) -> Tensor:
    maxima = x.new_zeros((*x.shape[:-1], 1), dtype=torch.float32)
    x = as_stack(x)
    arguments = core.ROW_MAXIMA.pack(torch.get_num_threads(), *x.shape, *dense_fields(x), maxima.data_ptr())
    core.loaded().call("mx_row_maxima", arguments)
    return maxima


def product(p: Product) -> Tensor:
    # Locals keep every temporary alive until the call returns.
    a, b, out_dtype, bias, offsets, across, alpha, beta, a_format, a_global = p
    b, columns, rule = b.canonical(), p.columns, 0
    if isinstance(a, Packed):
        leading, depth = [a.data.shape[0]], a.length
        left = NO_DENSE + packed_fields(a)
    else:
        *leading, depth = a.shape
        a = a.contiguous()
        left = (a.data_ptr(), TYPE_CODES[a.dtype], 0, depth, 1)
        if a_format is None:
            left += NO_PACKED
        else:
            left += (TYPE_CODES[a_format.name], *NO_PACKED[:6], *core.rows_fields(a_global))
            rule = RULE_CODES[a_format.default_rule]
    rows = math.prod(leading)
    out = torch.empty(*leading, columns, dtype=out_dtype, device=CPU)
    if not rows or not columns:
        return out
    if bias is not None and bias.shape != (columns,):
        bias = bias.expand(rows, columns)
    groups, ends = 1, 0
    if offsets is not None:
        offsets = offsets.contiguous()
        groups, ends = offsets.shape[0], offsets.data_ptr()
    header = torch.get_num_threads(), rows, columns, depth, across, groups, ends, alpha, beta, rule
    right = packed_fields(b) + (NO_DENSE if bias is None else dense_fields(bias))
    result = out.data_ptr(), TYPE_CODES[out_dtype], 0, columns, 1
    core.loaded().call("mx_product", core.PRODUCT.pack(*header, *left, *right, *result))
    return out


KERNELS = (
    Kernel("cpu.quantize", "quantize", declines, quantize),
    Kernel("cpu.dequantize", "dequantize", declines, dequantize),
    Kernel("cpu.row_maxima", "row_maxima", declines, row_maxima),
    Kernel("cpu.product", "product", declines, product, takes_any_rank=True),
)
