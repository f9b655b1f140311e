"""Weights that were padded, and scales that were put in cuBLAS's tiles, as in ModelOpt's files for ComfyUI."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mxtensor._checkpoint.entries import Entry, Form, canonical_parts
from mxtensor._checkpoint.files.containers import parse_json
from mxtensor._checkpoint.schemes.base import Stored
from mxtensor._checkpoint.schemes.modelopt import ModelOpt
from mxtensor._checkpoint.schemes.raw import changed
from mxtensor._formats import NVFP4
from mxtensor._layouts import round_up, unswizzle_scales
from mxtensor._tensor.base import Parts

LAYERS_KEY = "_quantization_metadata"  # In a header: the format of each layer, for ComfyUI.
SETTINGS_KEY = "quantization_config"  # In a header: ModelOpt's settings, once it has prepared a single file.
TILE = (128, 4)
PADDINGS = (16, 32)
SAMPLED_LAYERS = 8
DECISIVE = 8  # Standard deviations.


class Padded:
    """Marks a layout whose weights may have been padded with zeros, to multiples of one of `PADDINGS`."""


def tiled_shape(rows: int, blocks: int) -> tuple[int, int]:
    return round_up(rows, TILE[0]), round_up(blocks, TILE[1])


def unswizzled(stored: Stored, name: str, rows: int, blocks: int) -> Entry:
    """Claims the scales of a matrix. They may cover more than it, if they were padded before they were tiled."""
    entry = stored.claim(name, name.removesuffix("_scale"))
    shape = entry.form.shape
    allowed = [tiled_shape(rows, blocks), tiled_shape(rows, round_up(blocks, PADDINGS[0]))]
    if shape not in allowed or entry.form.dtype.itemsize != 1:
        raise ValueError(
            f"{name} in {stored.path} has shape {shape}, but swizzled scales for its weight are bytes of shape "
            f"{allowed[0]}; it is damaged, or of another scheme"
        )

    def arrange(scale: Tensor) -> Tensor:
        return _in_rows(scale)[:rows, :blocks].contiguous().view(scale.dtype)

    return changed(entry, entry.form._replace(shape=(rows, blocks)), arrange)


def _in_rows(scale: Tensor) -> Tensor:
    return unswizzle_scales(scale.view(torch.uint8).flatten(), *scale.shape)


def header_settings(stored: Stored) -> dict[str, Any]:
    """ModelOpt's, if a header has them."""
    for metadata in stored.metadata:
        if "quant_algo" in metadata.get(SETTINGS_KEY, ""):
            settings = parse_json(metadata[SETTINGS_KEY], f"the {SETTINGS_KEY} in the header of {stored.path}")
            older = settings.get("quantization")
            return settings | (older if isinstance(older, dict) else {})
    return {}


class PreparedModelOpt(Padded, ModelOpt):
    """ModelOpt can pad and swizzle NVFP4 for single-file runtimes, and records neither. Its nibbles stay in order."""

    def read(self, stored: Stored) -> dict[str, Entry]:
        stored.settings = stored.settings or header_settings(stored)
        tensors = stored.unclaimed
        grids = {}
        for module in stored.ending(".weight_scale_2"):
            shape = tensors[f"{module}.weight"].form.shape
            if len(shape) == 2:
                grids[f"{module}.weight_scale"] = shape[0], 2 * shape[1] // NVFP4.block
        is_swizzled = bool(grids) and _is_swizzled(stored, grids)
        for name, (rows, blocks) in grids.items():
            if is_swizzled:
                tensors[name] = unswizzled(stored, name, rows, blocks)
            elif tensors[name].form.shape == (rows, round_up(blocks, PADDINGS[0])):
                tensors[name] = _first_columns(tensors[name], blocks)
        return super().read(stored)


def _first_columns(entry: Entry, columns: int) -> Entry:
    form = Form((entry.form.shape[0], columns), entry.form.dtype)
    return changed(entry, form, lambda scale: scale[:, :columns].contiguous())


def _is_swizzled(stored: Stored, grids: Mapping[str, tuple[int, int]]) -> bool:
    """The shapes tell, unless every matrix fills whole tiles. Then the values do, or else the mark for ComfyUI."""
    scales = {name: stored.unclaimed[name] for name in grids}
    if any(entry.form.shape != tiled_shape(*entry.form.shape) for entry in scales.values()):
        return False
    for name, (rows, blocks) in grids.items():
        if scales[name].form.shape not in ((rows, blocks), (rows, round_up(blocks, PADDINGS[0]))):
            return True
    sampled = sorted(scales.values(), key=lambda entry: -entry.form.values)[:SAMPLED_LAYERS]
    evidence = sum(_evidence_of_tiles(entry.read()) for entry in sampled) / math.sqrt(len(sampled))
    if abs(evidence) > DECISIVE:
        return evidence > 0
    if any(LAYERS_KEY in metadata for metadata in stored.metadata):
        return True
    raise ValueError(
        f"ModelOpt prepared {stored.path} for a single-file runtime, and nothing tells whether it swizzled the scales; "
        "export it again without that step"
    )


def _evidence_of_tiles(scale: Tensor) -> float:
    """How much better rows and columns explain the scales once they are unswizzled, in standard deviations.

    A weight's rows and input channels differ in size, and the wrong order mixes them.
    """
    codes = scale.view(torch.uint8)  # They are close to the logarithms.
    noise = float(codes.double().var()) * 2 * math.sqrt(sum(codes.shape))
    return (_explained(_in_rows(codes)) - _explained(codes)) / noise if noise else 0.0


def _explained(codes: Tensor) -> float:
    centred = codes.double() - codes.double().mean()
    return sum(float(centred.sum(axis).square().sum()) / codes.shape[axis] for axis in (0, 1))


def without_padding(entry: Entry, shape: tuple[int, ...]) -> Entry:
    """A packed matrix cut to the model's `shape`, if it is that with padding."""
    form = entry.form._replace(shape=shape)
    if form == entry.form or len(shape) != len(entry.form.shape):
        return entry
    for size, padded in zip(shape, entry.form.shape, strict=True):
        if padded not in (size, *(round_up(size, step) for step in PADDINGS)):
            return entry

    def cut(q: Any) -> Tensor:
        parts = canonical_parts(q)._asdict()
        kept = {role: parts[role][tuple(map(slice, part.shape))].contiguous() for role, part in form.parts().items()}
        return form.wrap(Parts(**kept))

    return changed(entry, form, cut)
