"""How kernels see tensors, and device functions that load and store tiles of packed rows.

A tile is named by `rows`, a vector of int64 row numbers, and by `start`, its first value along the
blocked axis, which is a multiple of its `WIDTH`. `live` masks the rows. `matrix` indexes a stack.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mxtensor._backends.triton.elements import narrow, widen
from mxtensor._backends.triton.launch import varying
from mxtensor._layouts import SWIZZLED, Packed, block_count, divide_up


class Strided(NamedTuple):
    """A stack of dense matrices. Triton specializes on strides of 1, and so coalesces along either axis."""

    pointer: Any
    matrix_stride: Any
    row_stride: Any
    column_stride: Any


@varying("matrix_stride", "row_stride")
class Column(NamedTuple):
    """A `Strided` of one value a row, such as a global scale, which may or may not be expanded from a single one."""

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


@varying("scale_matrix_stride", "scale_row_stride", "blocks")
class LooseRows(NamedTuple):
    """`PackedRows` for a kernel that gains nothing from aligned scales, so that one binary serves more lengths.

    It repeats the fields, since Triton's compiler does not see those of a subclass.
    """

    data: Any
    data_matrix_stride: Any
    data_row_stride: Any
    scale: Any
    scale_matrix_stride: Any
    scale_row_stride: Any
    length: Any
    used_bytes: Any
    blocks: Any


def strided(tensor: Tensor | None) -> Strided | Column | None:
    """Of up to three dimensions. One of size 1 gets stride 0, so that it broadcasts."""
    if tensor is None:
        return None
    strides = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    kind = Column if tensor.shape[-1:] == (1,) else Strided
    return kind(tensor, *(0, 0, 0, *strides)[-3:])


def is_transposed(tensor: Tensor) -> bool:
    """Whether memory runs down the rows."""
    return tensor.shape[-2] > 1 and tensor.stride(-2) == 1 and tensor.stride(-1) > 1


def packed_rows(packed: Packed) -> PackedRows:
    """Of a matrix or a stack."""
    data, scale, _, format, length, layout = packed
    blocks, stacked = block_count(format, length), data.dim() == 3 and data.shape[0] > 1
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
) -> tl.tensor:
    """A dense tile in float32; zero outside the matrix."""
    columns = start + tl.arange(0, WIDTH)[None, :]
    mask = live[:, None] & (columns < length)
    return widen(tl.load(addresses(tensor, matrix, rows[:, None], columns), mask, other=0.0))


@triton.jit
def _at_most(count: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return tl.minimum(count, LIMIT).to(tl.int32)


@triton.jit
def _load_places(
    tensor: Strided, corner: tl.tensor, rows: tl.tensor, row_count: tl.tensor, columns: tl.tensor, length: tl.tensor
) -> tl.tensor:
    """`rows` and `columns` are int32, and count from the address `corner`."""
    at = corner + columns.to(tl.int64) * tensor.column_stride + rows.to(tl.int64) * tensor.row_stride
    return tl.load(at, (rows < row_count) & (columns < length), other=0.0)


@triton.jit
def _load_across(
    tensor: Strided,
    corner: tl.tensor,
    row_count: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """Triton deals rows to threads in turn, so they are loaded out of order. Putting them back moves nothing."""
    places = tl.arange(0, ROWS)[:, None]
    rows = places % (ROWS // RUN) * RUN + places // (ROWS // RUN)
    values = _load_places(tensor, corner, rows, row_count, tl.arange(0, WIDTH)[None, :], length)
    return tl.reshape(tl.permute(tl.reshape(values, (RUN, ROWS // RUN, WIDTH)), (1, 0, 2)), (ROWS, WIDTH))


@triton.jit
def _load_along(
    tensor: Strided,
    corner: tl.tensor,
    row_count: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """Triton deals 16 bytes to each thread in turn, so the later pieces of a run are loaded as further rows."""
    PIECE: tl.constexpr = 128 // tensor.pointer.dtype.element_ty.primitive_bitwidth
    PIECES: tl.constexpr = RUN // PIECE
    places = tl.arange(0, PIECES * ROWS)[:, None]
    along = tl.arange(0, WIDTH // PIECES)[None, :]
    columns = along // PIECE * RUN + along % PIECE + places // ROWS * PIECE
    values = _load_places(tensor, corner, places % ROWS, row_count, columns, length)
    values = tl.reshape(values, (PIECES, ROWS, WIDTH // RUN, PIECE))
    return tl.reshape(tl.permute(values, (1, 2, 0, 3)), (ROWS, WIDTH))


@triton.jit
def load_tile(
    tensor: Strided,
    matrix: tl.tensor,
    first_row: tl.tensor,
    rows_left: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    RUN: tl.constexpr,
    RUNS_DOWN: tl.constexpr = False,
) -> tl.tensor:
    """A dense tile in its own dtype; zero outside the matrix. The last three arguments change only the speed.

    Every thread that holds part of a block works out its scale, so each gets RUN neighbours in a row. With
    RUNS_DOWN it gets a patch, of 16 bytes by RUN. TRANSPOSED, for a row stride of 1, gives such patches too.
    """
    corner = addresses(tensor, matrix, first_row, start)
    height, width = _at_most(rows_left, ROWS), _at_most(length - start, WIDTH)
    if TRANSPOSED:
        flipped = Strided(tensor.pointer, tensor.matrix_stride, tensor.column_stride, tensor.row_stride)
        values = tl.trans(_load_across(flipped, corner, width, height, WIDTH, ROWS, RUN))
    elif RUNS_DOWN:
        values = _load_across(tensor, corner, height, width, ROWS, WIDTH, RUN)
    else:
        values = _load_along(tensor, corner, height, width, ROWS, WIDTH, RUN)
    return values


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
def word_addresses(packed: PackedRows, matrix: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Rows that a cast has allocated hold whole words."""
    return row_addresses(packed, matrix, rows).to(tl.pointer_type(tl.int32))


@triton.jit
def store_words(
    packed: PackedRows,
    matrix: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    words: tl.tensor,
    F: tl.constexpr,
) -> None:
    """Stores the words of `quantize_blocks`, up to the end of the last block."""
    COUNT: tl.constexpr = words.shape[1]
    PER_WORD: tl.constexpr = 8 if F.bits == 4 else 4
    first = start // (COUNT * PER_WORD) * COUNT
    at = tl.arange(0, COUNT)[None, :]
    mask = live[:, None] & (at < _at_most(tl.cast(packed.blocks, tl.int64) * (F.block // PER_WORD) - first, COUNT))
    if F.bits == 6:
        row = row_addresses(packed, matrix, rows)
        for byte in tl.static_range(3):
            tl.store(row + 3 * (first + at) + byte, (words >> (8 * byte)).to(tl.uint8), mask)
    else:
        tl.store(word_addresses(packed, matrix, rows) + first + at, words, mask)


@triton.jit
def store_scales(
    packed: PackedRows,
    matrix: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    first_block: tl.tensor,
    scales: tl.tensor,
    F: tl.constexpr,
    SWIZZLED: tl.constexpr,
) -> None:
    """Stores scale codes, (rows, blocks). Swizzled tiles must cover the padding too, and write zeros to it."""
    blocks = first_block + tl.arange(0, scales.shape[1])
    mask = live[:, None] & (blocks < packed.blocks)[None, :]
    if SWIZZLED:
        if F.has_relative_scales:  # The padding was loaded as zeros, whose MX scale code is zero already.
            scales = tl.where(mask, scales, 0)
        mask = (blocks < (packed.blocks + 3) // 4 * 4)[None, :]
    tl.store(scale_addresses(packed, matrix, rows, blocks, SWIZZLED), scales.to(tl.uint8), mask)
