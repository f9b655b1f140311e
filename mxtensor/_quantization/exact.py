"""MXFP4 as NVFP4. Their elements are alike, and E4M3 holds 18 powers of two, so the values can stay as they are."""

from collections.abc import Sequence
from typing import TypeGuard

import torch
from torch import Tensor

from mxtensor._formats import E4M3, MXFP4, NVFP4, Format
from mxtensor._layouts import CANONICAL
from mxtensor._tensor import BlockScaledTensor

LARGEST_POWER = 256.0  # Of two, in E4M3.
MAGNITUDES = 0x77  # The bits of a byte's two elements, without their signs.


def stays_exact(piece: Tensor, format: Format, axis: int) -> TypeGuard[BlockScaledTensor]:
    """Whether a piece of a weight can take that format, with blocks along `axis`, through this module."""
    return isinstance(piece, BlockScaledTensor) and (piece.format, piece.axis, format) == (MXFP4, axis, NVFP4)


def _block_scales(q: BlockScaledTensor) -> Tensor:
    """Zero for a block of zeros, whose stored scale may be anything."""
    data, scale = q._arranged(CANONICAL)._parts[:2]
    is_used = (data.unflatten(-1, (scale.shape[-1], -1)) & MAGNITUDES).amax(-1) > 0
    return scale.view(MXFP4.scale.dtype).float() * is_used


def needed_scale(q: BlockScaledTensor) -> Tensor:
    """For each matrix, the least global scale under which E4M3 holds its largest block scale."""
    return _block_scales(q).amax((-2, -1), keepdim=True) / LARGEST_POWER


def exact_global_scale(needed: Sequence[Tensor]) -> Tensor:
    """The least power of two that is no less than any of them, and has a finite reciprocal."""
    largest = torch.stack(list(needed)).amax(0)
    power = largest.double().log2().ceil().exp2().float().clamp(min=torch.finfo(torch.float32).tiny)
    return torch.where(largest > 0, power, 1.0)


def as_nvfp4(q: BlockScaledTensor, rounded: BlockScaledTensor) -> tuple[BlockScaledTensor, int]:
    """`rounded`, with the elements of `q` in each block whose scale fits its global one; and how many do not."""
    parts = rounded._arranged(CANONICAL)._parts
    data, scale, global_scale, _ = parts
    assert global_scale is not None
    wanted = _block_scales(q).repeat_interleave(MXFP4.block // NVFP4.block, -1)[..., : scale.shape[-1]]
    codes = (wanted / global_scale).clamp(max=E4M3.max).to(E4M3.dtype)
    fits = codes.double() * global_scale == wanted
    kept = q._arranged(CANONICAL)._parts.data[..., : data.shape[-1]]
    by_block = (*scale.shape, -1)
    data = torch.where(fits[..., None], kept.reshape(by_block), data.reshape(by_block)).flatten(-2)
    scale = torch.where(fits, codes.view(torch.uint8), scale)
    return rounded._replace(parts._replace(data=data, scale=scale), layout=CANONICAL), int((~fits).sum())
