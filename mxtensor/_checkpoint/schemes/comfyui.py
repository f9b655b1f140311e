"""ComfyUI's single files. They have ModelOpt's names, swizzled block scales, and each byte's high nibble first."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mxtensor._checkpoint.entries import Entry, Form
from mxtensor._checkpoint.files.containers import parse_json
from mxtensor._checkpoint.schemes.base import (
    OWN_LAYOUT,
    Field,
    Fields,
    Layout,
    LinearLayout,
    Modules,
    Stored,
    usable_scales,
)
from mxtensor._checkpoint.schemes.fp8 import FP8_DTYPES
from mxtensor._checkpoint.schemes.modelopt import ModelOpt
from mxtensor._checkpoint.schemes.raw import changed, viewed
from mxtensor._checkpoint.schemes.swizzled import LAYERS_KEY, Padded, tiled_shape, unswizzled
from mxtensor._formats import FP8, FP8_TENSOR, MXFP8, NVFP4, Format, takes_static_scale
from mxtensor._layouts import round_up, swizzle_scales
from mxtensor._tensor import BlockScaledTensor

LAYER_MARK = ".comfy_quant"  # A layer's settings as JSON in a tensor, which is how ComfyUI itself saves them.
OLD_MARK = "scaled_fp8"  # A tensor in files from before layers had settings. Two values in it mean dense activations.
DENSE_INPUTS = "full_precision_matrix_mult"
BLOCK_FORMATS = {format.name: format for format in (NVFP4, MXFP8)}
PLAIN_FORMATS = {"float8_e4m3fn": torch.float8_e4m3fn, "float8_e5m2": torch.float8_e5m2}
NAMES = {format: name for name, format in BLOCK_FORMATS.items()} | {FP8_TENSOR: "float8_e4m3fn"}
# Parts of an all-in-one file that ComfyUI loads without its quantized layers.
DENSE_PARTS = ("first_stage_model.", "vae.", "audio_vae.", "vocoder.")
KEPT_METADATA = ("config",)  # Of a source's header: settings that ComfyUI cannot tell from a model's shapes.


def has_marked_layers(stored: Stored) -> bool:
    return any(name.endswith(LAYER_MARK) or _is_old_mark(name) for name in stored.unclaimed)


def _is_old_mark(name: str) -> bool:
    return name.rpartition(".")[2] == OLD_MARK


class ComfyUI(Padded, Layout):
    name = method = "comfyui"
    formats = (*BLOCK_FORMATS.values(), FP8_TENSOR)
    inputs_last = True
    splits_experts = True

    def read(self, stored: Stored) -> dict[str, Entry]:
        layers = _layers(stored)
        stored.settings = {**stored.settings, "layers": layers}
        forms = {}
        for module, settings in layers.items():
            if settings["format"] in PLAIN_FORMATS:
                _prepare_fp8(stored, module, settings)
            else:
                forms[module] = _prepare_blocks(stored, module, settings)
        static = [module for module, form in forms.items() if form.static_input]
        inputs = {module: float(stored.unclaimed[f"{module}.input_scale"].read().float().max()) for module in static}
        scales = usable_scales(inputs, stored.notes)
        entries = {}
        for module, form in forms.items():
            entries[f"{module}.weight"] = _Unswizzled().entry(stored, f"{module}.weight", form, scales.get(module))
            stored.unclaimed.pop(f"{module}.input_scale", None)
        return entries | _cast_entries(stored)

    def fp8_activations(self, stored: Stored, module: str, format: Format) -> Format | None:
        settings = stored.settings["layers"].get(module)
        return None if settings is None or settings.get(DENSE_INPUTS) else FP8

    def leaves_dense(self, name: str, is_experts: bool) -> str | None:
        if name.startswith(DENSE_PARTS):
            return "ComfyUI loads its autoencoders only as dense"
        return LinearLayout().leaves_dense(name, is_experts)

    def check(self, name: str, form: Form) -> None:
        super().check(name, form)
        if len(form.shape) != 2 or not name.endswith(".weight"):
            raise ValueError(f"comfyui stores the weights of named layers, unlike {name}; exclude it, or {OWN_LAYOUT}")
        if form.activations not in (None, form.format, FP8 if form.format == FP8_TENSOR else None):
            raise ValueError(f"comfyui has no scheme for {name}, which is {form.recipe}; {OWN_LAYOUT}")

    def fields(self, name: str, form: Form) -> Fields:
        assert form.format is not None
        fields = _Unswizzled().fields(name, form)
        if form.format == FP8_TENSOR:
            return fields
        rows = round_up(form.shape[0], form.format.block)
        shapes = {"data": (rows, fields["data"].form.shape[1]), "scale": tiled_shape(*fields["scale"].form.shape)}
        return fields | {
            role: Field(fields[role].name, fields[role].form._replace(shape=shapes[role])) for role in shapes
        }

    def encode(self, name: str, q: BlockScaledTensor) -> Iterator[tuple[str, Tensor]]:
        fields = self.fields(name, Form.of(q))
        parts = dict(_Unswizzled().encode(name, q))
        if q.format == FP8_TENSOR:
            return iter(parts.items())
        data = parts[fields["data"].name].view(torch.uint8)
        data = F.pad(data, (0, 0, 0, fields["data"].form.shape[0] - len(data)))
        arranged = {
            "data": _swapped(data) if q.format == NVFP4 else data,
            "scale": swizzle_scales(parts[fields["scale"].name].view(torch.uint8)),
        }
        for role, part in arranged.items():
            parts[fields[role].name] = part.view(fields[role].form.dtype).reshape(fields[role].form.shape)
        return iter(parts.items())

    def describe(self, modules: Modules) -> dict[str, Any]:
        return {"quant_method": self.method}

    def metadata(self, forms: Mapping[str, Form]) -> dict[str, str]:
        layers = {
            name.removesuffix(".weight"): {"format": NAMES[form.format]}
            | ({} if form.activations else {DENSE_INPUTS: True})
            for name, form in forms.items()
            if form.format is not None
        }
        return {"format": "pt", LAYERS_KEY: json.dumps({"format_version": "1.0", "layers": layers})}


class _Unswizzled(ModelOpt):
    """ComfyUI's tensors before they are arranged for its kernels."""

    name = ComfyUI.name


def _swapped(data: Tensor) -> Tensor:
    return (data << 4) | (data >> 4)


def _layers(stored: Stored) -> dict[str, dict[str, Any]]:
    """Claims the marks, and gives each quantized layer's settings."""
    tensors = stored.unclaimed
    layers: dict[str, Any] = {}
    for name in [name for name in tensors if _is_old_mark(name)]:
        settings = {"format": NAMES[FP8_TENSOR], DENSE_INPUTS: tensors.pop(name).form.values == 2}
        prefix = name.removesuffix(OLD_MARK)
        layers |= {module: settings for module in stored.ending(".weight_scale") if module.startswith(prefix)}
    for module in stored.ending(LAYER_MARK):
        text = bytes(tensors.pop(module + LAYER_MARK).read().flatten().view(torch.uint8).tolist())
        layers[module] = parse_json(text, f"{module}{LAYER_MARK} in {stored.path}")
    for metadata in stored.metadata:
        if LAYERS_KEY in metadata:
            listed = parse_json(metadata[LAYERS_KEY], f"the {LAYERS_KEY} of {stored.path}")["layers"]
            layers |= _under_full_names(stored, listed)
    return {
        module: {"format": settings} if isinstance(settings, str) else settings
        for module, settings in layers.items()
        if _is_quantized(stored, module)
    }


def _is_quantized(stored: Stored, module: str) -> bool:
    """A header may outlive the layers that it lists, as when another tool decodes or extracts them."""
    weight = stored.unclaimed.get(f"{module}.weight")
    return f"{module}.weight_scale" in stored.unclaimed or (weight is not None and weight.form.dtype.itemsize == 1)


def _under_full_names(stored: Stored, layers: Mapping[str, Any]) -> dict[str, Any]:
    """A header may leave out the prefix of the diffusion model."""
    modules = set(stored.ending(".weight"))
    first = next(iter(layers), "")
    prefixes = sorted((module.removesuffix(first) for module in modules if f".{module}".endswith(f".{first}")), key=len)
    prefix = next((each for each in prefixes if all(each + module in modules for module in layers)), "")
    return {prefix + module: settings for module, settings in layers.items()}


def _prepare_fp8(stored: Stored, module: str, settings: Mapping[str, Any]) -> None:
    """Leaves the layer as fp8.py reads it."""
    name = f"{module}.weight"
    codes = stored.claim(name, module)
    stored.unclaimed[name] = (
        viewed(codes, PLAIN_FORMATS[settings["format"]]) if codes.form.dtype == torch.uint8 else codes
    )
    stored.unclaimed[f"{name}_scale"] = stored.claim(f"{name}_scale", name)
    if settings.get(DENSE_INPUTS):
        stored.unclaimed.pop(f"{module}.input_scale", None)


def _prepare_blocks(stored: Stored, module: str, settings: Mapping[str, Any]) -> Form:
    """Leaves the layer's tensors as ModelOpt has them, and gives its form."""
    name = f"{module}.weight"
    format = BLOCK_FORMATS.get(settings["format"])
    if format is None:
        raise stored.unknown_scheme(module, f"ComfyUI's {settings['format']}")
    if settings.get("convrot") or (settings.get("params") or {}).get("convrot"):
        raise stored.unknown_scheme(module, "rotations that must run with the model")
    codes = stored.claim(name, module)
    if len(codes.form.shape) != 2 or codes.form.dtype.itemsize != 1:
        raise ValueError(f"{name} in {stored.path} is marked as {format}, but is no matrix of bytes; download it again")
    rows, width = codes.form.shape
    activations = None if settings.get(DENSE_INPUTS) else format
    is_static = takes_static_scale(activations) and f"{module}.input_scale" in stored.unclaimed
    form = Form((rows, width * 8 // format.element.bits), stored.dtype, format, 1, activations, is_static)
    codes = viewed(codes, torch.uint8)
    stored.unclaimed[name] = changed(codes, codes.form, _swapped) if format == NVFP4 else codes
    stored.unclaimed[f"{name}_scale"] = unswizzled(stored, f"{name}_scale", *form.parts()["scale"].shape)
    return form


def _cast_entries(stored: Stored) -> dict[str, Entry]:
    """Claims the float8 tensors of layers that have no scale of any name, which ComfyUI reads as they are."""
    scaled = {name.rpartition(".")[0] for name in stored.unclaimed if _may_scale(name, stored.unclaimed[name])}
    cast = [
        name
        for name, entry in stored.unclaimed.items()
        if entry.form.dtype in FP8_DTYPES and (name.endswith(".bias") or name.rpartition(".")[0] not in scaled)
    ]
    entries = {name: stored.claim(name, name) for name in cast}
    return {
        name: changed(each, Form(each.form.shape, torch.bfloat16), Tensor.bfloat16) for name, each in entries.items()
    }


def _may_scale(name: str, entry: Entry) -> bool:
    """A norm's `scale` and a block's `scale_shift_table` are parameters."""
    leaf = name.rpartition(".")[2]
    return "scale" in leaf and ("weight" in leaf or entry.form.dtype not in FP8_DTYPES)
