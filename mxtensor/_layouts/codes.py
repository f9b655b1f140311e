"""A row of elements as bytes, and its sizes."""

import math

import torch
from torch import Tensor

from mxtensor._formats import Format


def divide_up(value: int, step: int) -> int:
    return (value + step - 1) // step


def round_up(value: int, step: int) -> int:
    return divide_up(value, step) * step


def block_count(format: Format, length: int) -> int:
    """How many block scales a row has."""
    return divide_up(length, format.block) if format.scale.bits else 0


def row_bytes(format: Format, length: int) -> int:
    return round_up(length, format.padding) * format.element.bits // 8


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
    groups = groups.to(torch.uint8 if word == 8 else torch.int32 if word <= 32 else torch.int64)
    words = groups[..., 0]
    for i in range(1, word // width):
        words = words | groups[..., i] << (i * width)
    regrouped = [words >> shift & (2**new_width - 1) for shift in range(0, word, new_width)]
    return torch.stack(regrouped, -1).flatten(-2).to(torch.uint8)
