"""FP8 weights with floating-point scales for tiles (as in DeepSeek), rows or whole tensors.

They are read as dense, unless the caller asks to keep them packed. So are weights that were merely cast to FP8.
"""

import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mxtensor._checkpoint.entries import Entry, Form
from mxtensor._checkpoint.schemes.base import Layout, Stored, decode, usable_scales
from mxtensor._formats import FP8, FP8_BLOCK, FP8_TENSOR, Format
from mxtensor._layouts import divide_up

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz)
INPUT_SCALES = ("input_scale", "activation_scale")
# Signs that float8 weights have scales after all, under names that are not read here.
UNKNOWN_SCALES = re.compile(r"scale_weight|weight[._]?scale|[._]scales$|scale_inv|scaled_fp8|comfy_quant")


def read(stored: Stored, layout: Layout) -> dict[str, Entry]:
    """Claims them in any layout, since mixed checkpoints keep some layers this way."""
    found = {}
    for name in [name for name, entry in stored.unclaimed.items() if entry.form.dtype in FP8_DTYPES]:
        scale = next((name + suffix for suffix in ("_scale_inv", "_scale") if name + suffix in stored.unclaimed), None)
        if scale is not None and stored.unclaimed[scale].form.dtype.is_floating_point:
            found[name] = stored.claim(name, name), stored.claim(scale, name)
        elif stored.settings and name.endswith(".weight"):
            raise ValueError(
                f"{name} in {stored.path} is FP8, and has no scales that mxtensor knows; download it again"
            )
    entries = _packed_entries(stored, layout, found) if stored.keeps_fp8 else {}
    for name, parts in found.items():
        entries[name] = entries.get(name) or _entry(stored, name, *parts)
        stored.unclaimed.pop(f"{name.removesuffix('.weight')}.input_scale", None)
    return entries if layout.method else entries | _plain_entries(stored)


def _plain_entries(stored: Stored) -> dict[str, Entry]:
    """The tensors of a model that was cast to float8 as a whole, its norms and biases too."""
    cast = {name: entry for name, entry in stored.unclaimed.items() if entry.form.dtype in FP8_DTYPES}
    if not any(name.endswith("weight") for name in cast) or any(map(UNKNOWN_SCALES.search, stored.unclaimed)):
        return {}
    return {name: _widened(entry) for name, entry in cast.items()}


def _widened(entry: Entry) -> Entry:
    """Float8 values with no scales, as the bfloat16 ones that equal them."""

    def read_pieces(runs: Sequence[slice]) -> Iterator[Tensor]:
        return (piece.bfloat16() for piece in entry.pieces(runs))

    return Entry(entry.form._replace(dtype=torch.bfloat16), lambda: entry.read().bfloat16(), entry.stored, read_pieces)


def _declared_tiles(stored: Stored) -> list[tuple[int, int]]:
    groups = (stored.settings.get("config_groups") or {}).values()
    declared = [stored.settings.get("weight_block_size")]
    declared += [(group.get("weights") or {}).get("block_structure") for group in groups]
    return [(tile[0], tile[1]) for tile in declared if tile]


def _tile(stored: Stored, name: str, shape: tuple[int, ...], scale: Form) -> tuple[tuple[int, int], tuple[int, ...]]:
    """The rows and columns that share a scale, and the shape of the scales."""
    tiles = _declared_tiles(stored) or [FP8_BLOCK.block_shape]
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


def _format(stored: Stored, name: str, codes: Form, scales: Form) -> Format | None:
    """Ours that holds these very codes and scales, if there is one."""
    tile, grid = _tile(stored, name, codes.shape, scales)
    if codes.dtype != FP8.element.dtype:
        return None
    # A small matrix is a single tile, and then only the settings and the scales' rank tell what was meant.
    is_declared = tile in _declared_tiles(stored) and len(scales.shape) >= len(codes.shape)
    if tile[1] == FP8_BLOCK.block and (is_declared or grid[-1] > 1 or 1 < grid[-2] < codes.shape[-2]):
        return FP8_BLOCK
    if grid[-1] > 1:
        return FP8_BLOCK if tile[1] % FP8_BLOCK.block == 0 else None
    return FP8 if grid[-2] > 1 else FP8_TENSOR


def _packed_entries(stored: Stored, layout: Layout, found: dict[str, tuple[Entry, Entry]]) -> dict[str, Entry]:
    formats = {name: _format(stored, name, codes.form, scales.form) for name, (codes, scales) in found.items()}
    if dense := [name for name, format in formats.items() if format is None]:
        stored.notes.append(
            f"{len(dense)} FP8 weights, such as {dense[0]}, were decoded to dense ones, since keep_fp8 holds only "
            f"{FP8.element.dtype} under scales for whole rows or for multiples of {FP8_BLOCK.block} of their values"
        )
    static = {name: scale for name in found if (scale := _input_scale(stored, name)) is not None}
    by_module = {name.removesuffix(".weight"): float(scale) for name, scale in static.items() if scale.dim() == 0}
    usable = usable_scales(by_module, stored.notes)
    entries = {}
    for name, (codes, scales) in found.items():
        if (format := formats[name]) is None:
            continue
        module = name.removesuffix(".weight")
        input_scale = (
            torch.tensor(usable[module], dtype=torch.float32, device="cpu") if module in usable else static.get(name)
        )
        activations = layout.fp8_activations(stored, module, format) if input_scale is None else FP8_TENSOR
        shape = codes.form.shape
        form = Form(shape, stored.dtype, format, len(shape) - 1, activations, input_scale is not None)
        entries[name] = _packed_entry(stored, name, form, codes, scales, input_scale)
    return entries


def _input_scale(stored: Stored, name: str) -> Tensor | None:
    """Claims a weight's static scale for its activations: a scalar, or one for each expert of a stack."""
    prefix = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
    for leaf in INPUT_SCALES:
        if prefix + leaf in stored.unclaimed:
            scale = stored.claim(prefix + leaf, name).read().float()
            return scale.reshape(()) if scale.numel() == 1 else scale.flatten()
    return None


def _packed_entry(
    stored: Stored, name: str, form: Form, codes: Entry, scales: Entry, input_scale: Tensor | None
) -> Entry:
    (height, width), grid = _tile(stored, name, form.shape, scales.form)
    form = form._replace(cuts_tiles=form.has_tiles and height % FP8_BLOCK.block_rows != 0)

    def read() -> Tensor:
        step = FP8_BLOCK.block_rows if form.has_tiles else 1
        scale = (
            scales.read().float().reshape(grid)[..., torch.arange(0, form.shape[-2], step, device="cpu") // height, :]
        )
        where = f"{name} in {stored.path}"
        if form.format != FP8_BLOCK:
            return decode(where, form, codes.read(), global_scale=scale, input_scale=input_scale)
        scale = scale[..., torch.arange(0, form.length, FP8_BLOCK.block, device="cpu") // width]
        return decode(where, form, codes.read(), scale, input_scale=input_scale)

    return Entry(form, read, codes.stored + scales.stored)
