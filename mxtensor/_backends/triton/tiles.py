"""How kernels see tensors, and device functions that load and store tiles of packed rows.

A tile is named by `rows`, a vector of int64 row numbers, and by `start`, its first value along the
blocked axis, which is a multiple of its `WIDTH`. `live` masks the rows. `matrix` indexes a stack.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mxtensor._backends.triton.elements import narrow, widen
from mxtensor._layouts import SWIZZLED, Packed, block_count, divide_up


class Strided(NamedTuple):
    """A stack of dense matrices. Triton specializes on strides of 1, and so coalesces along either axis."""

    pointer: Any
    matrix_stride: Any
    row_stride: Any
    column_stride: Any


class PackedRows(NamedTuple):
    """A stack of packed matrices."""

    data: Any
    data_matrix_stride: Any
    data_row_stride: Any
    scale: Any
    scale_matrix_stride: Any
    scale_row_stride: Any  # When swizzled, between bands of 128 rows.
    length: Any
    used_bytes: Any  # Of a row, without its padding.
    blocks: Any


def as_stack(tensor: Tensor) -> Tensor:
    """(matrices, rows, length), without a copy up to three dimensions."""
    shape = (1, 1, *tensor.shape)
    return tensor.reshape(math.prod(shape[:-2]), *shape[-2:])


def strided(tensor: Tensor | None) -> Strided | None:
    """Of up to three dimensions. One of size 1 gets stride 0, so that it broadcasts."""
    if tensor is None:
        return None
    strides = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return Strided(tensor, *(0, 0, 0, *strides)[-3:])


def packed_rows(packed: Packed) -> PackedRows:
    """Of a matrix or a stack."""
    data, scale, _, format, length, layout = packed
    blocks, stacked = block_count(format, length), data.dim() == 3
    return PackedRows(
        data,
        data.stride(0) if stacked else 0,
        data.stride(-2),
        scale,
        scale.stride(0) if stacked else 0,
        divide_up(blocks, 4) * 512 if layout == SWIZZLED else scale.stride(-2),
        length,
        divide_up(length * format.element.bits, 8),
        blocks,
    )


@triton.jit
def addresses(tensor: Strided, matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """`rows` and `columns` broadcast against each other."""
    offsets = tl.cast(rows, tl.int64) * tensor.row_stride + tl.cast(columns, tl.int64) * tensor.column_stride
    return tensor.pointer + tl.cast(matrix, tl.int64) * tensor.matrix_stride + offsets


@triton.jit
def load_values(
    tensor: Strided,
    matrix: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    WIDTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """A dense tile in float32; zero outside the matrix. TRANSPOSED, for a row stride of 1, changes only the speed."""
    places = tl.arange(0, WIDTH)
    if TRANSPOSED:
        # Neighbouring places go to different threads. This order leaves each thread eight neighbouring
        # columns instead, so that no block is spread over warps.
        places = places % (WIDTH // 8) * 8 + places // (WIDTH // 8)
    columns = start + places[None, :]
    values = tl.load(addresses(tensor, matrix, rows[:, None], columns), live[:, None] & (columns < length), other=0.0)
    if TRANSPOSED:
        values = tl.reshape(tl.permute(tl.reshape(values, (rows.shape[0], 8, WIDTH // 8)), (0, 2, 1)), values.shape)
    return widen(values)


@triton.jit
def store_values(
    tensor: Strided,
    matrix: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    values: tl.tensor,
) -> None:
    columns = start + tl.arange(0, values.shape[1])[None, :]
    values = narrow(values, tensor.pointer.dtype.element_ty)
    tl.store(addresses(tensor, matrix, rows[:, None], columns), values, live[:, None] & (columns < length))


@triton.jit
def row_values(tensor: Strided, matrix: tl.tensor, rows: tl.tensor, live: tl.tensor) -> tl.tensor:
    """One value a row, such as a global scale; 1 in the rows that are not live."""
    return tl.load(addresses(tensor, matrix, rows, 0), live, other=1.0)


@triton.jit
def row_addresses(packed: PackedRows, matrix: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return packed.data + tl.cast(matrix, tl.int64) * packed.data_matrix_stride + rows[:, None] * packed.data_row_stride


@triton.jit
def scale_addresses(
    packed: PackedRows, matrix: tl.tensor, rows: tl.tensor, blocks: tl.tensor, SWIZZLED: tl.constexpr
) -> tl.tensor:
    if SWIZZLED:
        down = (rows >> 7) * packed.scale_row_stride + (rows & 31) * 16 + ((rows >> 5) & 3) * 4
        along = blocks // 4 * 512 + blocks % 4
    else:
        down = rows * packed.scale_row_stride
        along = blocks
    return packed.scale + tl.cast(matrix, tl.int64) * packed.scale_matrix_stride + down[:, None] + along[None, :]


@triton.jit
def load_scales(
    packed: PackedRows,
    matrix: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    F: tl.constexpr,
    SWIZZLED: tl.constexpr,
) -> tl.tensor:
    """uint8 scale codes, (rows, WIDTH / block); zero outside the matrix."""
    COUNT: tl.constexpr = WIDTH // F.block
    blocks = start // WIDTH * COUNT + tl.arange(0, COUNT)
    mask = live[:, None] & (blocks < packed.blocks)[None, :]
    return tl.load(scale_addresses(packed, matrix, rows, blocks, SWIZZLED), mask, other=0)


@triton.jit
def load_bytes(
    packed: PackedRows,
    matrix: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    F: tl.constexpr,
) -> tl.tensor:
    """The uint8 bytes of 4-bit or 8-bit codes. Bytes that hold only padding read as zero."""
    COUNT: tl.constexpr = WIDTH * F.bits // 8
    at = (start // WIDTH * COUNT + tl.arange(0, COUNT))[None, :]
    return tl.load(row_addresses(packed, matrix, rows) + at, live[:, None] & (at < packed.used_bytes), other=0)


@triton.jit
def split_pairs(codes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd columns."""
    return tl.split(tl.reshape(codes, (codes.shape[0], codes.shape[1] // 2, 2)))


@triton.jit
def join_pairs(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.join(even, odd), (even.shape[0], even.shape[1] * 2))


@triton.jit
def load_code_pairs(
    packed: PackedRows,
    matrix: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    F: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The int32 codes of the even and of the odd columns. Padding that shares a byte with a value comes along."""
    if F.bits == 8:
        even, odd = split_pairs(load_bytes(packed, matrix, rows, live, start, WIDTH, F).to(tl.int32))
    elif F.bits == 4:
        both = load_bytes(packed, matrix, rows, live, start, WIDTH, F).to(tl.int32)
        even, odd = both & 15, both >> 4
    else:
        pairs = (start // 2 + tl.arange(0, WIDTH // 2))[None, :]
        at = row_addresses(packed, matrix, rows) + pairs + (pairs >> 1)
        mask = live[:, None] & (pairs * 2 < packed.length)
        both = tl.load(at, mask, other=0).to(tl.int32) | (tl.load(at + 1, mask, other=0).to(tl.int32) << 8)
        both >>= (pairs & 1).to(tl.int32) * 4
        even, odd = both & 63, (both >> 6) & 63
    return even, odd


@triton.jit
def store_codes(
    packed: PackedRows,
    matrix: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    codes: tl.tensor,
    F: tl.constexpr,
) -> None:
    """Packs int32 codes, (rows, WIDTH), and stores them up to the end of the last block."""
    WIDTH: tl.constexpr = codes.shape[1]
    COUNT: tl.constexpr = WIDTH * F.bits // 8
    first, end = start // WIDTH * COUNT, tl.cast(packed.blocks, start.dtype) * (F.block * F.bits // 8)
    row = row_addresses(packed, matrix, rows)
    if F.bits != 8:
        even, odd = split_pairs(codes)
        codes = even | (odd << F.bits)
    if F.bits == 6:
        even, odd = split_pairs(codes)
        at = first + 3 * tl.arange(0, WIDTH // 4)[None, :]
        for byte in tl.static_range(3):
            tl.store(row + at + byte, ((even | (odd << 12)) >> (8 * byte)).to(tl.uint8), live[:, None] & (at < end))
    else:
        at = first + tl.arange(0, COUNT)[None, :]
        tl.store(row + at, codes.to(tl.uint8), live[:, None] & (at < end))


@triton.jit
def store_scales(
    packed: PackedRows,
    matrix: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    first_block: tl.tensor,
    scales: tl.tensor,
    SWIZZLED: tl.constexpr,
) -> None:
    """Stores scale codes, (rows, blocks). Swizzled tiles must cover the padding too, and write zeros to it."""
    blocks = first_block + tl.arange(0, scales.shape[1])
    mask = live[:, None] & (blocks < packed.blocks)[None, :]
    if SWIZZLED:
        scales = tl.where(mask, scales, 0)
        mask = (blocks < (packed.blocks + 3) // 4 * 4)[None, :]
    tl.store(scale_addresses(packed, matrix, rows, blocks, SWIZZLED), scales.to(tl.uint8), mask)
