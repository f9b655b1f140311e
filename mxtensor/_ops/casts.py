"""The quantize, dequantize and row_maxima operators. Blocks run along the last axis."""

import math

import torch
from torch import Tensor

from mxtensor._backends.interface import Problem, cast_problem, describe_device
from mxtensor._backends.selection import select
from mxtensor._formats import Format, resolve_rule
from mxtensor._layouts import CANONICAL, Packed, empty_parts
from mxtensor._ops import library
from mxtensor._ops.library import contiguous_rows


def _check_source(x: Tensor) -> None:
    library.check_float(x.dtype, "a tensor to quantize")
    if x.dim() == 0:
        raise ValueError("a 0-dimensional tensor has no axis to block; add one with .unsqueeze(0)")


def _check_quantize(x: Tensor, format: Format, global_scale: Tensor | None, layout: str) -> None:
    _check_source(x)
    library.check_layout(layout, format, x.shape[:-1])
    library.check_global_scale(format, global_scale, x.shape[:-1])
    library.check_devices(x, global_scale)


def _quantize(x: Tensor, name: str, rule: str, global_scale: Tensor | None, layout: str) -> tuple[Tensor, Tensor]:
    format = Format.named(name)
    rule = resolve_rule(format, rule)
    _check_quantize(x, format, global_scale, layout)
    problem = cast_problem("quantize", x, format, layout=layout, rule=rule)
    return select(problem).run(x, format, rule, global_scale, layout)


def _quantize_fake(x: Tensor, name: str, rule: str, global_scale: Tensor | None, layout: str) -> tuple[Tensor, Tensor]:
    _check_quantize(x, Format.named(name), global_scale, layout)
    return empty_parts(Format.named(name), x.shape[:-1], x.shape[-1], x.device, layout)


def _checked_packed(
    data: Tensor, scale: Tensor, global_scale: Tensor | None, name: str, length: int, dtype: torch.dtype
) -> Packed:
    format = Format.named(name)
    library.check_float(dtype, "the result")
    library.check_packed(data, scale, global_scale, format, length)
    return Packed(contiguous_rows(data), contiguous_rows(scale), global_scale, format, length)


def _dequantize(
    data: Tensor, scale: Tensor, global_scale: Tensor | None, name: str, length: int, dtype: torch.dtype
) -> Tensor:
    packed = _checked_packed(data, scale, global_scale, name, length, dtype)
    problem = Problem(
        "dequantize", describe_device(data.device), packed.format, dtype, math.prod(data.shape[:-1]), length
    )
    return select(problem).run(packed, dtype)


def _dequantize_fake(
    data: Tensor, scale: Tensor, global_scale: Tensor | None, name: str, length: int, dtype: torch.dtype
) -> Tensor:
    _checked_packed(data, scale, global_scale, name, length, dtype)
    return data.new_empty((*data.shape[:-1], length), dtype=dtype)


def _row_maxima(x: Tensor) -> Tensor:
    _check_source(x)
    return select(cast_problem("row_maxima", x)).run(x)


def _row_maxima_fake(x: Tensor) -> Tensor:
    _check_source(x)
    return x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)


quantize = library.define(
    "quantize(Tensor x, str format, str rule, Tensor? global_scale, str layout) -> (Tensor, Tensor)",
    _quantize,
    _quantize_fake,
)
dequantize = library.define(
    "dequantize(Tensor data, Tensor scale, Tensor? global_scale, str format, SymInt length, ScalarType dtype)"
    " -> Tensor",
    _dequantize,
    _dequantize_fake,
)
row_maxima = library.define("row_maxima(Tensor x) -> Tensor", _row_maxima, _row_maxima_fake)


def pack(x: Tensor, format: Format, rule: str, global_scale: Tensor | None, layout: str = CANONICAL) -> Packed:
    data, scale = quantize(x, format.name, rule, global_scale, layout)
    return Packed(data, scale, global_scale, format, x.shape[-1], layout)


def unpack(packed: Packed, dtype: torch.dtype) -> Tensor:
    if packed.layout != CANONICAL:
        library.check_not_freed(packed.scale)
    data, scale, global_scale, format, length, _ = packed.canonical()
    return dequantize(data, scale, global_scale, format.name, length, dtype)
