"""Apple MLX's quantized weights, for reading: our bytes as uint32, beside `NAME.scales`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mxtensor._checkpoint.entries import Entry, Form
from mxtensor._checkpoint.schemes.base import Field, Layout, Stored, decode
from mxtensor._checkpoint.schemes.raw import changed, constant
from mxtensor._formats import E4M3, MXFP4, MXFP8, NVFP4, Format, takes_static_scale
from mxtensor._layouts import unpack_codes
from mxtensor._model.families import EMBEDDING

WORD_BITS = 32
FORMATS_BY_WORDS = {format.block * format.element.bits / WORD_BITS: format for format in (MXFP4, NVFP4, MXFP8)}
OTHERWISE = "unless MLX"  # Among the settings: those that hold if no weight is MLX's.
AFFINE = "affine"
LARGEST_NVFP4 = NVFP4.element.max * E4M3.max  # MLX's global scale is the value that this stands for.


def with_mlx_settings(config: dict[str, Any], usual: dict[str, Any]) -> dict[str, Any]:
    """Takes MLX's settings out of a config.json, if it has them. They name no method."""
    settings = config.get("quantization", usual)
    if not isinstance(settings, dict) or "quant_method" in settings or not {"bits", "group_size"} <= settings.keys():
        return usual
    config.pop("quantization", None)
    others = usual if "quant_method" in usual else {}
    activations = config.pop("quantize_activations", False)
    return settings | {"quant_method": MLX.method, "quantize_activations": activations, OTHERWISE: others}


def drop_stale_settings(stored: Stored) -> None:
    """MLX's settings stay in the config.json of a model that another tool decoded, or quantized again."""
    has_parts = (
        entry.form.dtype == torch.uint32 or name.endswith(".scales") for name, entry in stored.unclaimed.items()
    )
    if OTHERWISE in stored.settings and not any(has_parts):
        stored.settings = stored.settings[OTHERWISE]


class MLX(Layout):
    name = method = "mlx"
    inputs_last = True

    def read(self, stored: Stored) -> dict[str, Entry]:
        entries = {f"{module}.weight": _entry(stored, module) for module in stored.ending(".scales")}
        for name, entry in stored.unclaimed.items():
            if entry.form.dtype == torch.uint32 and name.endswith(".weight"):
                stored.claim(name.removesuffix("weight") + "scales", name)
        if not any(entry.form.format for entry in entries.values()):
            raise stored.unknown_scheme("every layer", "MLX's affine integers, not its mxfp4, nvfp4 or mxfp8")
        return entries


def _entry(stored: Stored, module: str) -> Entry:
    """Only affine layers have floating-point scales. The others' shapes tell their format, as they tell MLX."""
    name = f"{module}.weight"
    words = stored.claim(name, f"{module}.scales")
    scales = stored.claim(f"{module}.scales", name)
    *rows, width = words.form.shape
    if words.form.dtype != torch.uint32 or not rows or scales.form.shape[:-1] != tuple(rows) or not scales.form.values:
        raise _misfit(stored, module, words, scales)
    own = stored.settings.get(module)
    own = {"mode": AFFINE} | own if isinstance(own, dict) else None
    if scales.form.dtype.is_floating_point and scales.form.dtype.itemsize > 1:
        return _affine_entry(stored, module, own or stored.settings, words, scales)
    format = FORMATS_BY_WORDS.get(width / scales.form.shape[-1])
    if format is None or scales.form.dtype != torch.uint8:
        raise _misfit(stored, module, words, scales)
    if own is not None and own["mode"] != format.name:
        raise ValueError(f"{module} in {stored.path} is stored as {format}, but config.json says {own['mode']}")
    return _packed_entry(stored, module, format, words, scales)


def _misfit(stored: Stored, module: str, words: Entry, scales: Entry) -> ValueError:
    return ValueError(
        f"{module} in {stored.path} has scales of shape {scales.form.shape} for words of shape {words.form.shape}, "
        "which fits none of MLX's modes under the settings in config.json; download it again"
    )


def _packed_entry(stored: Stored, module: str, format: Format, words: Entry, scales: Entry) -> Entry:
    *rows, blocks = scales.form.shape
    is_linear = len(rows) == 1 and not EMBEDDING.search(module.rpartition(".")[2])
    activations = format if is_linear and stored.settings.get("quantize_activations") else None
    # MLX gives activations no global scale, which is a static one of 1.
    form = Form((*rows, blocks * format.block), stored.dtype, format, len(rows), activations)
    form = form._replace(static_input=takes_static_scale(activations))
    multiplier = constant(1.0)
    if format.has_global_scale and f"{module}.global_scale" in stored.unclaimed:
        wanted = Field(f"{module}.global_scale", Form(tuple(rows[:-1]), torch.float32))
        largest = stored.claim_field(wanted, module)
        multiplier = changed(largest, wanted.form, lambda value: value.float() / LARGEST_NVFP4)

    def made(form: Form, data: Tensor, scale: Tensor, global_scale: Tensor) -> Tensor:
        input_scale = constant(1.0).read() if form.static_input else None
        outer = global_scale if format.has_global_scale else None
        return decode(f"{module}.weight in {stored.path}", form, data, scale, outer, input_scale)

    def read_pieces(runs: Sequence[slice]) -> Iterator[Tensor]:
        outer = multiplier.read()
        for run, data, scale in zip(runs, words.pieces(runs), scales.pieces(runs), strict=True):
            piece = form._replace(shape=(len(data), *form.shape[1:]))
            yield made(piece, data, scale, outer[run] if outer.numel() > 1 else outer)

    return Entry(
        form,
        lambda: made(form, words.read(), scales.read(), multiplier.read()),
        words.stored + scales.stored + multiplier.stored,
        read_pieces,
    )


def _affine_entry(stored: Stored, module: str, scheme: Mapping[str, Any], words: Entry, scales: Entry) -> Entry:
    """Integers under a scale and an offset for each group. Mixed models keep routers so, and they are read as dense."""
    *rows, groups = scales.form.shape
    bits = scheme["bits"]
    size = scheme["group_size"]
    fits = bits in range(1, 9) and groups * size * bits == words.form.shape[-1] * WORD_BITS
    if scheme.get("mode", AFFINE) != AFFINE or not fits:
        raise _misfit(stored, module, words, scales)
    offsets = stored.claim_field(Field(f"{module}.biases", scales.form), module)
    form = Form((*rows, groups * size), stored.dtype)

    def read_pieces(runs: Sequence[slice]) -> Iterator[Tensor]:
        for data, scale, offset in zip(words.pieces(runs), scales.pieces(runs), offsets.pieces(runs), strict=True):
            codes = unpack_codes(data.view(torch.uint8), bits).unflatten(-1, (groups, size))
            yield torch.addcmul(offset.float()[..., None], codes.float(), scale.float()[..., None]).flatten(-2)

    return Entry.of_pieces(form, read_pieces, words.stored + scales.stored + offsets.stored)
