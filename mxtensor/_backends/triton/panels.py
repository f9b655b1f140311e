"""The product for many rows: bounded panels of the weight are decoded once, for the platform's own GEMM."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mxtensor._backends.interface import Product
from mxtensor._backends.triton import casts
from mxtensor._backends.triton.elements import HEADROOM
from mxtensor._backends.triton.schedule import finish_for, finish_sums
from mxtensor._layouts import block_count, divide_up, round_up, row_bytes

SCRATCH_BYTES = 64 << 20
COLUMN_STEP = 256  # Panels hold whole GEMM tiles and whole blocks.


def column_panels(p: Product, bytes_per_column: int) -> Iterator[tuple[slice, Product]]:
    """Ranges of the result's columns, about equal and within SCRATCH_BYTES, each with the product that fills it."""
    b, format = p.b.canonical(), p.b.format
    widest = max(SCRATCH_BYTES // max(bytes_per_column, 1) // COLUMN_STEP, 1) * COLUMN_STEP
    width = round_up(divide_up(p.columns, divide_up(p.columns, widest)), COLUMN_STEP) if p.columns else widest
    for begin in range(0, p.columns, width):
        end = min(begin + width, p.columns)
        if p.across:
            data = b.data[:, row_bytes(format, begin) : row_bytes(format, end)]
            scale = b.scale[:, block_count(format, begin) : block_count(format, end)]
            panel = b._replace(data=data, scale=scale, length=end - begin)
        else:
            panel = b.take(slice(begin, end))
        bias = p.epilogue.bias
        if bias is not None and bias.shape[-1:] == (p.columns,):
            bias = bias[..., begin:end]
        yield slice(begin, end), p._replace(b=panel, epilogue=p.epilogue._replace(bias=bias))


def _float32_sums(a: Tensor, b: Tensor) -> Tensor:
    # Only GPUs have a 16-bit GEMM with a float32 result, and the interpreter runs on the CPU.
    return torch.mm(a.float(), b.float()) if a.is_cpu else torch.mm(a, b, out_dtype=torch.float32)


def _multiply_panel(p: Product, a: Tensor, row_scale: Tensor | None, out: Tensor, direct: bool) -> None:
    weights = casts.dequantize(p.b._replace(global_scale=None), a.dtype)
    weights = weights if p.across else weights.t()
    e = p.epilogue._replace(row_scale=row_scale, column_scale=p.b.global_scale)
    if not direct:
        finish_sums(_float32_sums(a, weights)[None], finish_for(e, out, HEADROOM.value))
    elif e.bias is None:
        out.addmm_(a, weights, beta=0, alpha=e.alpha)
    else:
        torch.addmm(e.bias, a, weights, beta=e.beta, alpha=e.alpha, out=out)


def product(p: Product) -> Tensor:
    a, row_scale = casts.dense_operand(p)
    rows, depth = a.shape
    e = p.epilogue
    out = a.new_empty((rows, p.columns), dtype=e.out_dtype)
    # The GEMM can finish the results itself, unless a global scale or another dtype must come before the narrowing.
    unscaled = row_scale is None and p.b.global_scale is None
    direct = unscaled and e.out_dtype == a.dtype and (e.bias is None or e.bias.dtype == a.dtype)
    with torch.no_grad(), torch.autocast("cpu" if a.is_cpu else "cuda", enabled=False):
        for columns, panel in column_panels(p, 2 * depth + (0 if direct else 4 * rows)):
            _multiply_panel(panel, a, row_scale, out[:, columns], direct)
    return out
