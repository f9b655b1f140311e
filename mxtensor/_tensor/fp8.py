"""`FP8Tensor`: the formats whose only scale is a float32."""

import torch
from torch import Tensor

from mxtensor._formats import FP8, FP8_FORMATS, Format
from mxtensor._layouts import CANONICAL, LAYOUTS, TILES, empty_parts
from mxtensor._ops import library
from mxtensor._tensor.base import BlockScaledTensor, Parts, Spec, compact_scale
from mxtensor._tensor.classes import as_bytes, checked_axis, format_of_class, scale_per_row
from mxtensor._tensor.pointers import has_values


class FP8Tensor(BlockScaledTensor):
    """E4M3 elements under a float32 scale for each row, each matrix or each tile of 128 by 128."""

    @classmethod
    def from_parts(
        cls,
        qdata: Tensor,
        scale: Tensor | float,
        format: str | Format = FP8,
        *,
        axis: int = -1,
        dtype: torch.dtype = torch.float32,
    ) -> BlockScaledTensor:
        """Wraps elements, and the scales that multiply them.

        Args:
            qdata: float8_e4m3fn or uint8, in the tensor's shape.
            scale: For fp8 and fp8_tensor, positive values that broadcast to `qdata` and do not vary along `axis`.
                For fp8_block, one for each tile, or one for each 128 values along `axis`.
            format: "fp8", "fp8_tensor" or "fp8_block".
            axis: The axis that a row's scale, or a block, runs along.
            dtype: The dtype that it decodes to.
        """
        format = format_of_class(format, FP8Tensor, "an FP8")
        library.check_float(dtype, "dtype")
        data = as_bytes(qdata, f"{format} qdata", format.element.dtype)
        axis = checked_axis(axis, data.dim())
        data = library.contiguous_rows(data.movedim(axis, -1))
        if format.has_outer_scale:
            no_blocks = empty_parts(format, data.shape[:-1], 0, data.device)[1]
            parts = Parts(data, no_blocks, scale_per_row(scale, data, axis, "scale"))
        else:
            parts = Parts(data, _scale_per_block(scale, data, axis, format))
        return cls._wrap(parts, Spec(format.name, axis, format.default_rule), qdata.shape, dtype)

    @property
    def scale(self) -> Tensor:
        """A copy of the float32 scales, in the smallest form that `from_parts` takes."""
        if (per_row := compact_scale(self._global_scale, self.axis)) is not None:
            return per_row
        library.check_not_freed(self._scale)
        is_tiled = has_values(self._scale) and TILES.keeps(self.format, self._scale)
        return (TILES.pack(self.format, self._scale) if is_tiled else self._scale.clone()).movedim(-1, self.axis)


BlockScaledTensor._classes |= {format.name: FP8Tensor for format in FP8_FORMATS}


def _scale_per_block(scale: Tensor | float, data: Tensor, axis: int, format: Format) -> Tensor:
    """Canonical scales, from those of tiles or of each row's blocks."""
    library.check_not_freed(scale)
    given = torch.as_tensor(scale, dtype=torch.float32, device=data.device).detach()
    if not torch.compiler.is_compiling() and has_values(given) and not (given.isfinite() & (given >= 0)).all():
        raise ValueError(f"the {format} scales must be finite and not negative")
    rows, length = data.shape[:-1], data.shape[-1]
    shapes = []
    for layout in (TILES, LAYOUTS[CANONICAL]):
        if layout.holds(format, rows):
            *outer, blocks = layout.scale_shape(format, rows, length)
            shapes.append((*outer[:axis], blocks, *outer[axis:]))
            if given.shape == shapes[-1]:
                return layout.unpack(format, given.movedim(axis, -1), rows, length).contiguous()
    raise ValueError(
        f"{format} values of shape {tuple(data.movedim(-1, axis).shape)} need a scale of shape "
        f"{' or '.join(map(str, shapes))}, not {tuple(given.shape)}; its tiles are {format.block_shape}"
    )
