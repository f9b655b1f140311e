"""Where the bytes sit. Every arrangement here has an exact inverse.

Canonical order puts the blocked axis last and pads it to whole blocks. A row's codes form a
little-endian bit stream, so element 2i of FP4 is the low nibble. Scales follow in a second tensor,
one byte a block. The swizzled layout moves only the scales, into NVIDIA's tiles of 128 by 4.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mxtensor._formats import Format

CANONICAL = "canonical"
SWIZZLED = "swizzled"


class Packed(NamedTuple):
    """Rows of blocks, as kernels see them."""

    data: Tensor  # uint8 (..., rows, row bytes)
    scale: Tensor  # uint8 (..., rows, blocks), or (..., tiles * 512) when swizzled
    global_scale: Tensor | None  # float32 (..., rows, 1), for NVFP4
    format: Format
    length: int
    layout: str = CANONICAL

    def canonical(self) -> Packed:
        if self.layout == CANONICAL:
            return self
        scale = unswizzle_scales(self.scale, self.data.shape[-2], block_count(self.format, self.length))
        return self._replace(scale=scale, layout=CANONICAL)

    def arranged(self, layout: str) -> Packed:
        if layout == self.layout:
            return self
        if layout == CANONICAL:
            return self.canonical()
        return self._replace(scale=swizzle_scales(self.scale), layout=layout)

    def take(self, index: int | slice | Tensor) -> Packed:
        """Indexes the first dimension: a matrix of a stack, or canonical rows of a matrix."""
        global_scale = None if self.global_scale is None else self.global_scale[index]
        return self._replace(data=self.data[index], scale=self.scale[index], global_scale=global_scale)


def divide_up(value: int, step: int) -> int:
    return (value + step - 1) // step


def round_up(value: int, step: int) -> int:
    return divide_up(value, step) * step


def block_count(format: Format, length: int) -> int:
    return divide_up(length, format.block)


def block_bytes(format: Format) -> int:
    return format.block * format.element.bits // 8


def row_bytes(format: Format, length: int) -> int:
    return block_count(format, length) * block_bytes(format)


def scale_shape(format: Format, rows: Sequence[int], length: int, layout: str = CANONICAL) -> tuple[int, ...]:
    blocks = block_count(format, length)
    if layout == CANONICAL:
        return (*rows, blocks)
    return (*rows[:-1], round_up(rows[-1], 128) * round_up(blocks, 4))


def empty_parts(
    format: Format, rows: Sequence[int], length: int, device: torch.device, layout: str = CANONICAL
) -> tuple[Tensor, Tensor]:
    """Uninitialized codes and scales."""
    return (
        torch.empty((*rows, row_bytes(format, length)), dtype=torch.uint8, device=device),
        torch.empty(scale_shape(format, rows, length, layout), dtype=torch.uint8, device=device),
    )


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """One code a byte to a little-endian bit stream, along the last axis."""
    return _regroup_bits(codes, bits, 8)


def unpack_codes(data: Tensor, bits: int) -> Tensor:
    return _regroup_bits(data, 8, bits)


def _regroup_bits(fields: Tensor, width: int, new_width: int) -> Tensor:
    if width == new_width:
        return fields
    word = math.lcm(width, new_width)
    groups = fields.unflatten(-1, (fields.shape[-1] * width // word, word // width))
    groups = groups.to(torch.uint8 if word == 8 else torch.int32)
    words = groups[..., 0]
    for i in range(1, word // width):
        words = words | groups[..., i] << (i * width)
    regrouped = [words >> shift & (2**new_width - 1) for shift in range(0, word, new_width)]
    return torch.stack(regrouped, -1).flatten(-2).to(torch.uint8)


def swizzle_scales(scale: Tensor) -> Tensor:
    """(..., rows, blocks) to (..., tiles * 512), zero-padded, in cuBLASLt's SWIZZLE_32_4_4 order."""
    *stack, rows, blocks = scale.shape
    padded = F.pad(scale, (0, -blocks % 4, 0, -rows % 128))
    tiles = padded.reshape(*stack, divide_up(rows, 128), 4, 32, divide_up(blocks, 4), 4)
    return tiles.transpose(-4, -2).flatten(-5)


def unswizzle_scales(scale: Tensor, rows: int, blocks: int) -> Tensor:
    stack = scale.shape[:-1]
    tiles = scale.reshape(*stack, divide_up(rows, 128), divide_up(blocks, 4), 32, 4, 4)
    padded = tiles.transpose(-4, -2).reshape(*stack, round_up(rows, 128), round_up(blocks, 4))
    return padded[..., :rows, :blocks].contiguous()
