"""A checkpoint's tensors, described up front and read only on demand."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxtensor._formats import FLOAT_DTYPES, Format
from mxtensor._layouts import CANONICAL, TILES, block_count, round_up, row_bytes
from mxtensor._tensor import BlockScaledTensor, with_activations
from mxtensor._tensor.base import Parts, Spec
from mxtensor._tensor.pointers import has_values

PIECE_VALUES = 1 << 22  # Weights are quantized and decoded in pieces of about this size.
PieceReader = Callable[[Sequence[slice]], Iterator[Tensor]]


class Form(NamedTuple):
    """Everything about a tensor except its values. A dense one has no format."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    format: Format | None = None
    axis: int = 0
    activations: Format | None = None
    static_input: bool = False  # Whether its activations have a calibrated scale.
    scale_rule: str | None = None
    cuts_tiles: bool = False  # Whether rows of one tile have different scales, so that a file needs those of each.

    @staticmethod
    def of(tensor: Tensor) -> Form:
        if not isinstance(tensor, BlockScaledTensor):
            return Form(tuple(tensor.shape), tensor.dtype)
        facts = tensor.format, tensor.axis, tensor.activations, tensor._input_scale is not None
        form = Form(tuple(tensor.shape), tensor.dtype, *facts, tensor._spec.scale_rule)
        cuts_tiles = form.has_tiles and has_values(tensor._scale) and not TILES.keeps(tensor.format, tensor._scale)
        return form._replace(cuts_tiles=cuts_tiles)

    @property
    def has_tiles(self) -> bool:
        """Whether a file holds one block scale for each tile, and not for each row of it."""
        return self.format is not None and TILES.holds(self.format, self.rows) and not self.cuts_tiles

    @property
    def rows(self) -> tuple[int, ...]:
        return (*self.shape[: self.axis], *self.shape[self.axis + 1 :])

    @property
    def length(self) -> int:
        return self.shape[self.axis]

    @property
    def values(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Its size, less any global scales."""
        if self.format is None:
            return self.values * self.dtype.itemsize
        return int(math.prod(self.rows) * round_up(self.length, self.format.padding) * self.format.bits_per_value / 8)

    @property
    def recipe(self) -> str:
        weights = dtype_name(self.dtype) if self.format is None else self.format.name
        return f"{weights} x {self.activations}" if self.activations else weights

    def pieces(self) -> list[slice]:
        """Runs of the first dimension, which cut no tile."""
        tile = self.format.block_rows if self.format and len(self.shape) == 2 else 1
        step = round_up(max(PIECE_VALUES * self.shape[0] // max(self.values, 1), 1), tile)
        return [slice(start, start + step) for start in range(0, self.shape[0], step)]

    def transposed(self) -> Form:
        last = len(self.shape) - 1
        axis = {last: last - 1, last - 1: last}.get(self.axis, self.axis) if self.format else 0
        return self._replace(shape=(*self.shape[:-2], self.shape[-1], self.shape[-2]), axis=axis)

    def wrap(self, parts: Parts) -> BlockScaledTensor:
        """A packed tensor of this form around canonical parts of the right shapes."""
        assert self.format is not None
        activations = None if self.activations is None else self.activations.name
        spec = Spec(self.format.name, self.axis, self.scale_rule or self.format.default_rule, activations)
        return BlockScaledTensor._wrap(parts, spec, self.shape, self.dtype)

    def parts(self) -> dict[str, Form]:
        """The canonical parts of a packed tensor of this form, by their names in `Parts`."""
        assert self.format is not None
        per_row = {"global_scale": self.format.has_outer_scale, "input_scale": self.static_input}
        return {
            "data": Form((*self.rows, row_bytes(self.format, self.length)), torch.uint8),
            "scale": Form((*self.rows, block_count(self.format, self.length)), self.format.scale.storage),
            **{role: Form((*self.rows, 1), torch.float32) for role, present in per_row.items() if present},
        }

    def blank(self) -> Tensor:
        """An uninitialized tensor of this form."""
        if self.format is None:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        return self.wrap(Parts(**{role: part.blank() for role, part in self.parts().items()}))


@dataclass(frozen=True)
class Entry:
    form: Form
    read: Callable[[], Tensor]
    stored: tuple[str, ...] = ()  # The names in the files that it is made from.
    read_pieces: PieceReader | None = None  # If it need not be read whole.
    decoded: Entry | None = None  # For another tool's FP8 weight that was kept packed: the same one, dense.

    @staticmethod
    def of(tensor: Tensor) -> Entry:
        return Entry(Form.of(tensor), lambda: tensor.detach().cpu())

    @staticmethod
    def of_scales(values: Sequence[float], shape: tuple[int, ...]) -> Entry:
        return Entry.of(torch.tensor(values, dtype=torch.float32, device="cpu").reshape(shape))

    @staticmethod
    def of_pieces(form: Form, read_pieces: PieceReader, stored: tuple[str, ...]) -> Entry:
        """A dense tensor that is decoded a piece at a time, even when it is wanted whole."""

        def read() -> Tensor:
            dense = form.blank()
            for run, piece in zip(form.pieces(), read_pieces(form.pieces()), strict=True):
                dense[run] = piece
            return dense

        return Entry(form, read, stored, read_pieces)

    def pieces(self, runs: Sequence[slice]) -> Iterator[Tensor]:
        """Runs of the first dimension. Each is valid only until the next is taken."""
        return self.read_pieces(runs) if self.read_pieces else map(self.read().__getitem__, runs)

    def with_activations(self, activations: Format | None) -> Entry:
        """The same packed weight, with no static scale for them."""
        form = self.form._replace(activations=activations, static_input=False)
        read: Any = self.read
        return Entry(form, lambda: with_activations(read(), activations), self.stored, decoded=self.decoded)

    def transposed(self) -> Entry:
        decoded = self.decoded and self.decoded.transposed()
        return Entry(self.form.transposed(), lambda: self.read().transpose(-2, -1), self.stored, decoded=decoded)


def canonical_parts(q: BlockScaledTensor) -> Parts:
    return q._arranged(CANONICAL)._parts


def with_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous tensor of `dtype`. Unlike `.to`, it never copies packed bytes."""
    if isinstance(tensor, BlockScaledTensor):
        return Form.of(tensor)._replace(dtype=dtype).wrap(canonical_parts(tensor).map(Tensor.contiguous))
    return tensor.to(dtype).contiguous()


def check_finite(name: str, q: BlockScaledTensor) -> None:
    if not q._is_finite():
        raise ValueError(f"{name} holds NaN or infinity; repair the weight, or leave it dense with exclude")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


DTYPES_BY_NAME = {dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts layer 2 before layer 10."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"([0-9]{1,18})", name))]
