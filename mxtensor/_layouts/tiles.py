"""One scale for each tile, as files and users hold those of a block that spans rows.

In memory every row repeats its tile's scale, so that slicing, joining and writing rows never round again.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from mxtensor._formats import Format
from mxtensor._layouts.codes import block_count, divide_up
from mxtensor._layouts.scales import Layout


class Tiles(Layout):
    def holds(self, format: Format, rows: Sequence[int]) -> bool:
        return format.block_rows > 1 and bool(rows)

    def scale_shape(self, format: Format, rows: Sequence[int], length: int) -> tuple[int, ...]:
        return (*rows[:-1], divide_up(rows[-1], format.block_rows), block_count(format, length))

    def pack(self, format: Format, scale: Tensor) -> Tensor:
        return scale[..., :: format.block_rows, :].clone(memory_format=torch.contiguous_format)

    def unpack(self, format: Format, scale: Tensor, rows: Sequence[int], length: int) -> Tensor:
        return scale.index_select(-2, torch.arange(rows[-1], device=scale.device) // format.block_rows)

    def keeps(self, format: Format, scale: Tensor) -> bool:
        """Whether `pack` loses nothing. It would after rows were cut, joined or written off a tile's edge."""
        rows = scale.shape[:-1]
        return self.holds(format, rows) and torch.equal(self.unpack(format, self.pack(format, scale), rows, 0), scale)


TILES = Tiles()
