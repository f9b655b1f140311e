"""Training's numerics in plain PyTorch. Every other backend gives these bytes."""

from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from mxtensor._backends.reference import casts
from mxtensor._backends.training import (
    HADAMARD_GAIN,
    HADAMARD_SIGNS,
    HADAMARD_SIZE,
    PLACE_FACTOR,
    DualCast,
    OuterProduct,
    Parts,
)
from mxtensor._formats import Format
from mxtensor._layouts import Packed, block_count, round_up, row_bytes

WORD = 0xFFFFFFFF


def scramble(words: Tensor) -> Tensor:
    """MurmurHash3's finalizer, on 32-bit words held in int64."""
    words = words & WORD
    words = (words ^ words >> 16) * (0x85EBCA6B - 2**32) & WORD
    words = (words ^ words >> 13) * (0xC2B2AE35 - 2**32) & WORD
    return words ^ words >> 16


def noise(seed: Tensor, first_row: int, rows: int, columns: int) -> Tensor:
    """24 random bits for each value. They depend on its place alone, so any tiling gives the same."""
    keys = scramble(seed.long() + torch.arange(first_row, first_row + rows, device=seed.device))
    return (scramble(keys[:, None] ^ torch.arange(columns, device=seed.device)) >> 8).int()


def hadamard(values: Tensor) -> Tensor:
    """The orthonormal transform of each 16 values along the last axis, in the order that fixes its rounding."""
    signs = [(-1 if HADAMARD_SIGNS >> i & 1 else 1) / HADAMARD_GAIN for i in range(HADAMARD_SIZE)]
    mixed = values.reshape(-1, HADAMARD_SIZE) * values.new_tensor(signs)
    for distance in (1, 2, 4, 8):
        low, high = mixed.reshape(-1, 2, distance).unbind(1)
        mixed = torch.stack((low + high, low - high), 1)
    return mixed.reshape(values.shape)


def _pack_rows(cast: DualCast, x: Tensor, first_row: int, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    values = F.pad(x.float(), (0, -x.shape[1] % cast.format.block))
    bits = None if cast.seeds is None else noise(cast.seeds[0], first_row, *values.shape)
    return casts.pack_blocks(values, cast.format, cast.rule, global_scale, x.dtype, cast.square, bits)


def _pack_columns(cast: DualCast, x: Tensor, first_row: int, group: int) -> tuple[Tensor, Tensor]:
    values = F.pad(x.float().T, (0, -len(x) % cast.format.block))
    bits = None if cast.seeds is None else noise(cast.seeds[1], first_row, values.shape[1], len(values)).T
    global_scale = None if cast.column_global is None else cast.column_global[group]
    values, dtype = (hadamard(values), torch.float32) if cast.hadamard else (values, x.dtype)
    return casts.pack_blocks(values, cast.format, cast.rule, global_scale, dtype, cast.square, bits)


def _stretches(offsets: Tensor, tokens: int, format: Format, align: int) -> Iterator[tuple[int, range, slice, slice]]:
    """Each group that has tokens: its index and tokens, and where its codes and its scales lie in a column."""
    byte = block = 0
    for group, (begin, end) in enumerate(pairwise([0, *offsets.clamp(0, tokens).cummax(0).values.tolist()])):
        size, blocks = round_up(end - begin, align) * format.element.bits // 8, block_count(format, end - begin)
        if begin < end:
            yield group, range(begin, end), slice(byte, byte + size), slice(block, block + blocks)
        byte, block = byte + size, block + blocks


def dual_cast(cast: DualCast) -> Parts:
    outputs = cast.empty_outputs()
    row_data, row_scale, data, scale = (part.zero_() for part in outputs)
    x, rows = cast.x, cast.x.shape[-2]
    if x.numel() == 0:
        return outputs
    for group in range(len(x) if x.dim() == 3 else 1):
        index = group if x.dim() == 3 else slice(None)
        if cast.by_row:
            global_scale = None if cast.row_global is None else cast.row_global[index]
            row_data[index], row_scale[index] = _pack_rows(cast, x[index], group * rows, global_scale)
        if cast.by_column and cast.offsets is None:
            data[index], scale[index] = _pack_columns(cast, x[index], group * rows, group)
    if cast.by_column and cast.offsets is not None:
        for group, tokens, codes, scales in _stretches(cast.offsets, rows, cast.format, cast.align):
            packed, scale[:, scales] = _pack_columns(cast, x[tokens.start : tokens.stop], tokens.start, group)
            data[:, codes] = packed[:, : codes.stop - codes.start]
    return outputs


def gated_cast(cast: DualCast) -> Parts:
    assert cast.gated is not None
    return dual_cast(cast._replace(x=cast.gated.values(), gated=None))


def row_hashes(x: Tensor) -> Tensor:
    bits = x.view(torch.int32).long() if x.dtype == torch.float32 else x.view(torch.int16).long() << 16
    keys = torch.arange(x.shape[-1], device=x.device) * PLACE_FACTOR
    return scramble(bits ^ keys).sum(-1).int()


def group_values(columns: Packed, offsets: Tensor, align: int) -> dict[int, Tensor]:
    """The float32 values of each group that has tokens, padded to a multiple of 16."""
    format, values = columns.format, {}
    for group, tokens, codes, scales in _stretches(offsets, columns.length, format, align):
        data = columns.data[:, codes.start : codes.start + row_bytes(format, len(tokens))]
        global_scale = None if columns.global_scale is None else columns.global_scale[group]
        packed = Packed(data, columns.scale[:, scales], global_scale, format, round_up(len(tokens), HADAMARD_SIZE))
        values[group] = casts.dequantize(packed, torch.float32)
    return values


def outer_product(p: OuterProduct) -> Tensor:
    out = p.empty_output().zero_()
    left, right = group_values(p.a, p.offsets, p.align), group_values(p.b, p.offsets, p.align)
    with torch.autocast(out.device.type, enabled=False):
        for group in left:
            out[group] = left[group] @ right[group].T
    return out
