"""The orders in which block scales are held."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from mxtensor._formats import Format
from mxtensor._layouts.codes import block_count, divide_up, round_up

CANONICAL = "canonical"
SWIZZLED = "swizzled"


class Layout:
    """The canonical order, and the base of the others. `rows` is a tensor's shape without its blocked axis."""

    def holds(self, format: Format, rows: Sequence[int]) -> bool:
        return True

    def scale_shape(self, format: Format, rows: Sequence[int], length: int) -> tuple[int, ...]:
        return (*rows, block_count(format, length))

    def pack(self, format: Format, scale: Tensor) -> Tensor:
        """Canonical scales in this layout."""
        return scale

    def unpack(self, format: Format, scale: Tensor, rows: Sequence[int], length: int) -> Tensor:
        """The inverse of `pack`."""
        return scale


class Swizzled(Layout):
    """NVIDIA's tiles of 128 rows by 4 scale bytes."""

    def holds(self, format: Format, rows: Sequence[int]) -> bool:
        return format.scale.is_coded and bool(rows)

    def scale_shape(self, format: Format, rows: Sequence[int], length: int) -> tuple[int, ...]:
        return (*rows[:-1], round_up(rows[-1], 128) * round_up(block_count(format, length), 4))

    def pack(self, format: Format, scale: Tensor) -> Tensor:
        return swizzle_scales(scale)

    def unpack(self, format: Format, scale: Tensor, rows: Sequence[int], length: int) -> Tensor:
        return unswizzle_scales(scale, rows[-1], block_count(format, length))


# Those of a tensor in memory. Exported programs store a layout's position here, so only append.
LAYOUTS = {CANONICAL: Layout(), SWIZZLED: Swizzled()}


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
