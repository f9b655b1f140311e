"""What the launchers share: the cards they serve, and the structs of kernels/gpu/tensors.h."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxtensor import _compat
from mxtensor._backends.interface import Accepts, Device, Problem
from mxtensor._formats import FLOAT_DTYPES, MXFP4, MXFP8, NVFP4
from mxtensor._layouts import CANONICAL

AMD_ARCHS = ("gfx942", "gfx950")
TYPE_CODES = {dtype: code for code, dtype in enumerate(FLOAT_DTYPES)}
FORMAT_CODES = {MXFP4: 0, NVFP4: 1, MXFP8: 2}
DECODED = Accepts(tuple(FORMAT_CODES))
CANONICAL_DECODED = DECODED._replace(layouts=(CANONICAL,))
MAX_SIZE = 2**27  # Positions along one axis are 32-bit; addresses are not.
MAX_ROW_STRIDE = 2**26  # The decode kernel reaches a block's rows by 32-bit distances.
WIDE = 16  # Bytes that a kernel loads at once.

# Fields that each call fills in, by their codes in `struct`. All fields are multiples of 8 bytes, so none is padded.
LATER = "q"
TENSOR_MAP = "128s"
MAP_ALIGNMENT = 64


def card_declines(problem: Problem) -> str | None:
    if problem.device.capability >= 80 or problem.device.arch in AMD_ARCHS:
        return None
    return f"it needs sm_80 or later, gfx942 or gfx950, and the tensors are on {problem.device}"


def product_declines(problem: Problem) -> str | None:
    """What stops every native product."""
    if problem.across:
        return "it contracts only along the blocks"
    if max(problem.rows, problem.columns * (problem.groups or 1), problem.depth) > MAX_SIZE:
        return "the operands are too large for its grid"
    return None


def free_processors(device: Device) -> int:
    """Those that a kernel which keeps its blocks to the end may take."""
    return max(device.processors - _compat.reserved_processors(), 1)


def template(*fields: int | float | str) -> Callable[..., bytes]:
    """Packs a struct's numbers once. The result takes the other fields, in order, and gives the whole struct."""
    known, codes = [b""], ""
    for field in fields:
        if isinstance(field, str):
            codes += f"{len(known[-1])}s{field}"
            known += [b"", b""]
        else:
            known[-1] += struct.pack("d" if isinstance(field, float) else "q", field)
    codes = f"={codes}{len(known[-1])}s"
    padding = -struct.calcsize(codes) % MAP_ALIGNMENT if TENSOR_MAP in fields else 0
    pack = struct.Struct(f"{codes}{padding}x").pack

    def fill(*values: Any) -> bytes:
        parts = known.copy()
        parts[1::2] = values
        return pack(*parts)

    return fill


def dense_fields(tensor: Tensor | None) -> tuple[int | str, ...]:
    """A matrix, or what broadcasts to one."""
    if tensor is None:
        return LATER, 0, 0, 0
    strides = [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return LATER, TYPE_CODES[tensor.dtype], *(0, 0, *strides)[-2:]


def matrix_fields(dtype: torch.dtype, columns: int) -> tuple[int | str, ...]:
    """A contiguous matrix."""
    return LATER, TYPE_CODES[dtype], columns, 1


def rows_fields(tensor: Tensor | None) -> tuple[int | str, ...]:
    """The address, group stride and row stride of a matrix or a stack of them."""
    return (LATER, 0, 0) if tensor is None else (LATER, *(0, *tensor.stride())[-3:-1])


def groups_fields(offsets: Tensor | None) -> tuple[int | str, ...]:
    return LATER, 0 if offsets is None else offsets.shape[0]


class AlignedPart(NamedTuple):
    """How a kernel that needs rows on multiples of `step` bytes reads a packed part. Only an odd view is copied."""

    strides: tuple[int, ...]
    step: int
    is_in_place: bool

    @staticmethod
    def like(part: Tensor, step: int) -> AlignedPart:
        steps = part.stride()[:-1]
        is_in_place = (
            all(stride > 0 and stride % step == 0 for stride in steps) and max(steps[-1:] or [0]) < MAX_ROW_STRIDE
        )
        strides = part.stride() if is_in_place else torch.empty(part.shape, device="meta").stride()
        return AlignedPart(strides, step, is_in_place)

    @property
    def fields(self) -> tuple[int | str, ...]:
        return LATER, *(0, 0, *self.strides)[-3:-1]

    def of(self, part: Tensor) -> Tensor:
        if self.is_in_place and part.data_ptr() % self.step == 0:
            return part
        return part.new_empty_strided(part.shape, self.strides).copy_(part)
