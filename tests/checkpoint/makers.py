"""Packed weights made from random codes, with the values that those stand for. None of it goes through mxtensor."""

from typing import NamedTuple

import torch
from torch import nn

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
BLOCKS = {"mxfp4": 32, "nvfp4": 16, "mxfp8": 32}


class Codes(NamedTuple):
    data: torch.Tensor  # Bytes, with the first of two 4-bit elements in the low nibble.
    scale: torch.Tensor  # Bytes, by row.
    values: torch.Tensor  # Without a global scale.


def random_codes(format, *shape):
    *rows, length = shape
    grid = (*rows, length // BLOCKS[format])
    if format == "nvfp4":
        scale = (torch.rand(grid) / 16 + 0.02).to(torch.float8_e4m3fn)
        multiplier = scale.float()
    else:
        scale = torch.randint(120, 125, grid, dtype=torch.uint8)
        multiplier = 2.0 ** (scale.float() - 127)
    if format == "mxfp8":
        data = torch.randn(shape).to(torch.float8_e4m3fn)
        elements = data.float()
    else:
        codes = torch.randint(16, shape, dtype=torch.uint8)
        data = codes[..., 0::2] + 16 * codes[..., 1::2]
        elements = torch.cat([E2M1, -E2M1])[codes.long()]
    values = elements * multiplier.repeat_interleave(BLOCKS[format], -1)
    return Codes(data.view(torch.uint8), scale.view(torch.uint8), values)


def in_tiles(scale):
    """cuBLAS's order, by the formula for each scale's offset, in the shape of the padded grid."""
    rows, blocks = scale.shape
    across = -(-blocks // 4)
    row = torch.arange(rows)[:, None]
    block = torch.arange(blocks)
    offset = 512 * (row // 128 * across + block // 4) + 16 * (row % 32) + 4 * (row % 128 // 32) + block % 4
    tiled = torch.zeros(-(-rows // 128) * 128, 4 * across, dtype=torch.uint8)
    tiled.view(-1)[offset] = scale
    return tiled


def linears(*shapes):
    """Layers named 0, 1 and so on, with weights of these shapes."""
    return nn.Sequential(*(nn.Linear(inputs, outputs, bias=False) for outputs, inputs in shapes))


def assert_holds(weight, format, values, activations=None):
    assert (weight.format.name, weight.activations and weight.activations.name) == (format, activations)
    assert torch.equal(weight.dequantize(torch.float32), values)
