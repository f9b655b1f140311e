"""The C++ kernels."""

import math

import torch
from torch import Tensor

from mxtensor._backends.cpu import core
from mxtensor._backends.cpu.core import NO_DENSE, NO_PACKED, RULE_CODES, TYPE_CODES, dense_fields, packed_fields
from mxtensor._backends.interface import BYTE_SCALED, Accepts, Kernel, Problem, Product, Repeat, address, as_stack
from mxtensor._backends.training import GATED, TRAINED, DualCast, Gated, OuterProduct, Parts
from mxtensor._formats import FP8_FORMATS, Format
from mxtensor._layouts import CANONICAL, Packed, empty_parts

CPU = torch.device("cpu")
ACCEPTS = Accepts((*BYTE_SCALED.formats, *FP8_FORMATS))
THREADS, A, B_DATA, B_SCALE, B_GLOBAL, BIAS, OUT = 0, 10, 26, 29, 32, 35, 40  # Places among a product's fields.


def declines(problem: Problem) -> str | None:
    if problem.device.type != "cpu":
        return f"the tensors are on {problem.device}"
    loaded = core.load()
    return loaded if isinstance(loaded, str) else None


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


def _product_fields(p: Product, out: Tensor) -> list[float]:
    """For a contiguous `a` and offsets, and a canonical `b`."""
    a, b, (out_dtype, bias, alpha, beta, _, _), offsets, across, a_format, a_global, _ = p
    rows, columns, rule = math.prod(out.shape[:-1]), out.shape[-1], 0
    if isinstance(a, Packed):
        depth, left = a.length, NO_DENSE + packed_fields(a)
    else:
        depth = a.shape[-1]
        left = (a.data_ptr(), TYPE_CODES[a.dtype], 0, depth, 1)
        if a_format is None:
            left += NO_PACKED
        else:
            left += (TYPE_CODES[a_format.name], *NO_PACKED[:6], *core.rows_fields(a_global))
            rule = RULE_CODES[a_format.default_rule]
    if bias is not None and bias.shape != (columns,):
        bias = bias.expand(rows, columns)
    groups, ends = (1, 0) if offsets is None else (offsets.shape[0], offsets.data_ptr())
    header = torch.get_num_threads(), rows, columns, depth, across, groups, ends, alpha, beta, rule
    right = packed_fields(b) + (NO_DENSE if bias is None else dense_fields(bias))
    return [*header, *left, *right, out.data_ptr(), TYPE_CODES[out_dtype], 0, columns, 1]


def product(p: Product) -> Tensor:
    a, b, epilogue, offsets = p[:4]
    leading = a.data.shape[:1] if isinstance(a, Packed) else a.shape[:-1]
    out = torch.empty(*leading, p.columns, dtype=epilogue.out_dtype, device=CPU)
    if out.numel():
        a, offsets = a if isinstance(a, Packed) else a.contiguous(), None if offsets is None else offsets.contiguous()
        p = Product(a, b.canonical(), epilogue, offsets, *p[4:])  # It keeps the copies alive during the call.
        core.loaded().call("mx_product", core.PRODUCT.pack(*_product_fields(p, out)))
    return out


def prepare_product(p: Product) -> Repeat | None:
    if isinstance(p.a, Packed) or p.offsets is not None or p.a_global is not None or p.b.layout != CANONICAL:
        return None
    shape, dtype = (*p.a.shape[:-1], p.columns), p.epilogue.out_dtype
    if 0 in shape:
        return None
    template, loaded = _product_fields(p, torch.empty(shape, dtype=dtype, device="meta")), core.loaded()

    def repeat(
        a: Tensor, data: Tensor, scale: Tensor, global_scale: Tensor | None, bias: Tensor | None, *absent: Tensor | None
    ) -> Tensor:
        a, out, fields = a.contiguous(), torch.empty(*shape, dtype=dtype, device=CPU), template.copy()
        fields[THREADS], fields[A], fields[OUT] = torch.get_num_threads(), a.data_ptr(), out.data_ptr()
        fields[B_DATA], fields[B_SCALE] = data.data_ptr(), scale.data_ptr()
        if global_scale is not None:
            fields[B_GLOBAL] = global_scale.data_ptr()
        if bias is not None:
            fields[BIAS] = bias.data_ptr()
        loaded.call("mx_product", core.PRODUCT.pack(*fields))
        return out

    return repeat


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
    if cast.gated is None:
        core.loaded().call("mx_dual_cast", arguments)
    else:
        core.loaded().call("mx_gated_cast", arguments + _gated_arguments(cast.gated))
    return outputs


def _gated_arguments(gated: Gated) -> bytes:
    _, activation, slope, limit = gated.nonlinearity
    grad = NO_DENSE if gated.grad is None else dense_fields(gated.grad)
    matrices = *dense_fields(gated.gate), *dense_fields(gated.up), *grad
    return core.GATED_VALUES.pack(gated.gate.shape[1], gated.first, activation, slope, limit, *matrices)


def row_hashes(x: Tensor) -> Tensor:
    hashes = x.new_empty(x.shape[:-1], dtype=torch.int32)
    shape = (1, *x.shape)[-3:]
    arguments = core.ROW_HASHES.pack(torch.get_num_threads(), *shape, *dense_fields(x), hashes.data_ptr())
    core.loaded().call("mx_row_hashes", arguments)
    return hashes


def outer_product(p: OuterProduct) -> Tensor:
    out = p.empty_output()
    if out.numel():
        arguments = core.OUTER_PRODUCT.pack(
            *(torch.get_num_threads(), *out.shape, p.offsets.data_ptr(), p.align),
            *(*_column_fields(p.a), *_column_fields(p.b), *dense_fields(out)),
        )
        core.loaded().call("mx_outer_product", arguments)
    return out


KERNELS = (
    Kernel("cpu.quantize", "quantize", ACCEPTS, declines, quantize),
    Kernel("cpu.dequantize", "dequantize", ACCEPTS, declines, dequantize),
    Kernel("cpu.row_maxima", "row_maxima", ACCEPTS, declines, row_maxima),
    Kernel("cpu.product", "product", ACCEPTS, declines, product, takes_any_rank=True, prepare=prepare_product),
    Kernel("cpu.dual_cast", "dual_cast", TRAINED, declines, dual_cast),
    Kernel("cpu.gated_cast", "gated_cast", GATED, declines, dual_cast),
    Kernel("cpu.row_hashes", "row_hashes", ACCEPTS, declines, row_hashes),
    Kernel("cpu.outer_product", "outer_product", TRAINED, declines, outer_product),
)
