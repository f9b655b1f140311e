"""The parts of packed rows, together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mxtensor._formats import Format
from mxtensor._layouts.codes import row_bytes
from mxtensor._layouts.scales import CANONICAL, LAYOUTS


class Packed(NamedTuple):
    """Rows of blocks, as kernels see them."""

    data: Tensor  # uint8 (..., rows, row bytes)
    scale: Tensor  # `format.scale.storage`, in the layout's shape: canonically (..., rows, blocks)
    global_scale: Tensor | None  # float32 (..., rows, 1), where the format has an outer scale
    format: Format
    length: int
    layout: str = CANONICAL

    def canonical(self) -> Packed:
        return self.arranged(CANONICAL)

    def arranged(self, layout: str) -> Packed:
        if layout == self.layout:
            return self
        scale = LAYOUTS[self.layout].unpack(self.format, self.scale, self.data.shape[:-1], self.length)
        return self._replace(scale=LAYOUTS[layout].pack(self.format, scale), layout=layout)

    def take(self, index: int | slice | Tensor) -> Packed:
        """Indexes the first dimension: a matrix of a stack, or canonical rows of a matrix."""
        global_scale = None if self.global_scale is None else self.global_scale[index]
        return self._replace(data=self.data[index], scale=self.scale[index], global_scale=global_scale)


def empty_parts(
    format: Format, rows: Sequence[int], length: int, device: torch.device, layout: str = CANONICAL
) -> tuple[Tensor, Tensor]:
    """Uninitialized codes and block scales."""
    return (
        torch.empty((*rows, row_bytes(format, length)), dtype=torch.uint8, device=device),
        torch.empty(LAYOUTS[layout].scale_shape(format, rows, length), dtype=format.scale.storage, device=device),
    )
