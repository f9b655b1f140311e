"""FP8 weights with floating-point scales for tiles (as in DeepSeek), rows or whole tensors.

They are read as dense, unless the caller asks to keep them packed. So are weights that were merely cast to FP8.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mxtensor._checkpoint.entries import Entry, Form
from mxtensor._checkpoint.schemes.base import (
    INPUT_SCALES,
    Layout,
    Stored,
    decode,
    usable_for_experts,
    usable_scales,
)
from mxtensor._formats import FP8, FP8_BLOCK, FP8_TENSOR, Format
from mxtensor._layouts import divide_up

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz)
STACK_SCALE = "_weight_scale"  # ModelOpt's, for experts that stay in a stack.
SCALES = ("_scale_inv", "_scale", STACK_SCALE)
# Signs that float8 weights have scales after all, under names that are not read here.
UNKNOWN_SCALES = re.compile(r"scale_weight|weight[._]?scale|[._]scales$|scale_inv|scaled_fp8|comfy_quant")


def read(stored: Stored, layout: Layout) -> dict[str, Entry]:
    """Claims them in any layout, since mixed checkpoints keep some layers this way."""
    found = {}
    turned = set()
    for name in [name for name, entry in stored.unclaimed.items() if entry.form.dtype in FP8_DTYPES]:
        scale = next((name + suffix for suffix in SCALES if name + suffix in stored.unclaimed), None)
        if scale is not None and stored.unclaimed[scale].form.dtype.is_floating_point:
            codes, scales = stored.claim(name, name), stored.claim(scale, name)
            if scale == name + STACK_SCALE and _has_scales_for_outputs(codes.form, scales.form):
                codes = codes.transposed()
                turned.add(name)
            found[name] = codes, scales
        elif stored.settings and name.endswith(".weight"):
            raise ValueError(
                f"{name} in {stored.path} is FP8, and has no scales that mxtensor knows; download it again"
            )
    entries = {name: _entry(stored, name, *parts) for name, parts in found.items()}
    if stored.keeps_fp8:
        packed = _packed_entries(stored, layout, found)
        entries |= {name: replace(entry, decoded=entries[name]) for name, entry in packed.items()}
    for input_scale in (each for name in found for each in _input_scale_names(name)):
        stored.unclaimed.pop(input_scale, None)
    entries |= {name: entries[name].transposed() for name in turned}
    if layout.method != "mxtensor":  # Ours holds a float8 tensor only as the model did.
        _check_unscaled(stored)
    return entries if layout.method else entries | _plain_entries(stored)


def _has_scales_for_outputs(codes: Form, scales: Form) -> bool:
    """Whether a stack of (experts, in, out) has one scale, one for each expert, or one for each of their outputs."""
    return len(codes.shape) == 3 and (scales.values in (1, codes.shape[0]) or scales.shape == codes.shape[::2])


def _check_unscaled(stored: Stored) -> None:
    """Refuses float8 weights that have scales after all, which would otherwise load as their bare codes."""
    codes = [name for name, entry in stored.unclaimed.items() if entry.form.dtype in FP8_DTYPES]
    matrices = {name for name in codes if len(stored.unclaimed[name].form.shape) > 1 and "scale" not in name}
    for name in stored.unclaimed if matrices else ():
        module, dot, leaf = name.rpartition(".")
        # In a model that was cast as a whole, a parameter that is merely called a scale is float8 too.
        is_beside = "scale" in leaf and name not in codes and f"{module}{dot}weight" in matrices
        if is_beside or UNKNOWN_SCALES.search(name):
            raise ValueError(
                f"the FP8 weights in {stored.path} would not load with their scales, since mxtensor does not know "
                f"the scheme that {name} belongs to; start from the original model"
            )


def _plain_entries(stored: Stored) -> dict[str, Entry]:
    """The tensors of a model that was cast to float8 as a whole, its norms and biases too."""
    cast = {name: entry for name, entry in stored.unclaimed.items() if entry.form.dtype in FP8_DTYPES}
    if not any(name.endswith("weight") for name in cast):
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
    if not found and len(shape) > 2:  # A whole stack has one scale.
        return tile, grid
    raise ValueError(
        f"the scales of {name} in {stored.path} have shape {scale.shape}, which does not cover {shape} in tiles of "
        f"{tiles[0]}; check weight_block_size in config.json"
    )


def _in_grid(scales: Entry, grid: tuple[int, ...]) -> Tensor:
    values = scales.read().float()
    return values.reshape(()).expand(grid) if values.numel() == 1 else values.reshape(grid)


def _entry(stored: Stored, name: str, codes: Entry, scales: Entry) -> Entry:
    shape = codes.form.shape
    (height, width), grid = _tile(stored, name, shape, scales.form)

    def read_pieces(runs: Sequence[slice]) -> Iterator[Tensor]:
        scale = _in_grid(scales, grid)
        tile_of_row = torch.arange(shape[-2], device="cpu") // height
        for rows, piece in zip(runs, codes.pieces(runs), strict=True):
            own = scale[tile_of_row[rows]] if len(shape) == 2 else scale[rows][..., tile_of_row, :]
            yield piece.float().mul_(own.repeat_interleave(width, -1)[..., : shape[-1]])

    return Entry.of_pieces(Form(shape, stored.dtype), read_pieces, codes.stored + scales.stored)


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
    static = {name: scale for name in found if (scale := _input_scale(stored, layout, name)) is not None}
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


def _input_scale_names(name: str) -> list[str]:
    prefix = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
    return [prefix + leaf for leaf in INPUT_SCALES]


def _input_scale(stored: Stored, layout: Layout, name: str) -> Tensor | None:
    """A weight's static scale for its activations, if its scheme uses one: a scalar, or one for each expert."""
    found = next((stored.unclaimed[each] for each in _input_scale_names(name) if each in stored.unclaimed), None)
    if found is None or not layout.has_static_fp8_inputs(stored, name.removesuffix(".weight")):
        return None
    if found.form.values == 1 and name.endswith(".weight"):  # Its like are other layers.
        return found.read().float().reshape(())
    return usable_for_experts(name, found, stored.notes).read()


def _packed_entry(
    stored: Stored, name: str, form: Form, codes: Entry, scales: Entry, input_scale: Tensor | None
) -> Entry:
    (height, width), grid = _tile(stored, name, form.shape, scales.form)
    form = form._replace(cuts_tiles=form.has_tiles and height % FP8_BLOCK.block_rows != 0)

    def read() -> Tensor:
        step = FP8_BLOCK.block_rows if form.has_tiles else 1
        scale = _in_grid(scales, grid)[..., torch.arange(0, form.shape[-2], step, device="cpu") // height, :]
        where = f"{name} in {stored.path}"
        if form.format != FP8_BLOCK:
            return decode(where, form, codes.read(), global_scale=scale, input_scale=input_scale)
        scale = scale[..., torch.arange(0, form.length, FP8_BLOCK.block, device="cpu") // width]
        return decode(where, form, codes.read(), scale, input_scale=input_scale)

    return Entry(form, read, codes.stored + scales.stored)
