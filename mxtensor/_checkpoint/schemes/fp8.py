"""FP8 weights with floating-point scales for tiles (as in DeepSeek), rows or whole tensors. They are read as dense."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mxtensor._checkpoint.entries import Entry, Form
from mxtensor._checkpoint.schemes.base import Layout, Stored
from mxtensor._layouts import divide_up

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz)


class BlockFP8(Layout):
    name = method = "fp8"


def read(stored: Stored) -> dict[str, Entry]:
    """Claims them in any layout, since mixed checkpoints keep some layers this way."""
    entries = {}
    for name in [name for name, entry in stored.unclaimed.items() if entry.form.dtype in FP8_DTYPES]:
        scale = next((name + suffix for suffix in ("_scale_inv", "_scale") if name + suffix in stored.unclaimed), None)
        if scale is not None and stored.unclaimed[scale].form.dtype.is_floating_point:
            entries[name] = _entry(stored, name, stored.claim(name, name), stored.claim(scale, name))
            stored.unclaimed.pop(f"{name.removesuffix('.weight')}.input_scale", None)
        elif stored.settings and name.endswith(".weight"):
            raise ValueError(
                f"{name} in {stored.path} is FP8, and has no scales that mxtensor knows; download it again"
            )
    return entries


def _tile(stored: Stored, name: str, shape: tuple[int, ...], scale: Form) -> tuple[tuple[int, int], tuple[int, ...]]:
    """The rows and columns that share a scale, and the shape of the scales."""
    groups = (stored.settings.get("config_groups") or {}).values()
    declared = [stored.settings.get("weight_block_size")]
    declared += [(group.get("weights") or {}).get("block_structure") for group in groups]
    tiles = [(tile[0], tile[1]) for tile in declared if tile] or [(128, 128)]
    found = [size for size in scale.shape if size != 1]
    for tile in [*tiles, (1, shape[-1]), (shape[-2], shape[-1])]:
        grid = (*shape[:-2], divide_up(shape[-2], max(tile[0], 1)), divide_up(shape[-1], max(tile[1], 1)))
        if found == [size for size in grid if size != 1]:
            return tile, grid
    raise ValueError(
        f"the scales of {name} in {stored.path} have shape {scale.shape}, which does not cover {shape} in tiles of "
        f"{tiles[0]}; check weight_block_size in config.json"
    )


def _entry(stored: Stored, name: str, codes: Entry, scales: Entry) -> Entry:
    shape = codes.form.shape
    (height, width), grid = _tile(stored, name, shape, scales.form)

    def read_pieces(runs: Sequence[slice]) -> Iterator[Tensor]:
        scale = scales.read().float().reshape(grid)
        tile_of_row = torch.arange(shape[-2], device="cpu") // height
        for rows, piece in zip(runs, codes.pieces(runs), strict=True):
            own = scale[tile_of_row[rows]] if len(shape) == 2 else scale[rows][..., tile_of_row, :]
            yield piece.float().mul_(own.repeat_interleave(width, -1)[..., : shape[-1]])

    def read() -> Tensor:
        dense = form.blank()
        for rows, piece in zip(form.pieces(), read_pieces(form.pieces()), strict=True):
            dense[rows] = piece
        return dense

    form = Form(shape, stored.dtype)
    return Entry(form, read, codes.stored + scales.stored, read_pieces)
