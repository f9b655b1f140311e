"""The product, on decoded panels of the weight."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from mxtensor._backends.interface import Product, finish
from mxtensor._backends.reference.casts import dequantize, quantize_activations
from mxtensor._layouts import Packed

PANEL_VALUES = 1 << 22  # A product decodes at most about this many weights at a time.


def _left_operand(p: Product) -> Tensor:
    a = p.a
    if isinstance(a, Tensor) and p.a_format is not None:
        a = quantize_activations(a.float() if a.dtype == torch.float64 else a, p.a_format, p.a_global)
    return dequantize(a, torch.float32) if isinstance(a, Packed) else a


def _panels(b: Packed, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    step = max(PANEL_VALUES // max(b.length, 1), 1)
    for start in range(0, b.data.shape[0], step):
        rows = slice(start, start + step)
        yield rows, dequantize(b.take(rows), dtype)


def product(p: Product) -> Tensor:
    precision = torch.promote_types(p.epilogue.out_dtype, torch.float32)
    a, b = _left_operand(p).to(precision), p.b.canonical()
    sums = a.new_zeros(len(a), p.columns)
    ends = [len(a)] if p.offsets is None else p.offsets.clamp(0, len(a)).tolist()
    with torch.autocast(a.device.type, enabled=False):
        for group, (begin, end) in enumerate(pairwise([0, *ends])):
            if begin >= end:
                continue
            for rows, panel in _panels(b if p.offsets is None else b.take(group), precision):
                if p.across:
                    sums[begin:end] += a[begin:end, rows] @ panel
                else:
                    sums[begin:end, rows] = a[begin:end] @ panel.T
    return finish(sums, p.epilogue)
