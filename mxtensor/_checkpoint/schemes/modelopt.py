"""NVIDIA Model Optimizer's Hugging Face export."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import mxtensor
from mxtensor._checkpoint.entries import Entry, Form
from mxtensor._checkpoint.schemes.base import (
    OWN_LAYOUT,
    CacheScales,
    Field,
    LinearLayout,
    Modules,
    Recipe,
    Scheme,
    Stored,
    cache_module,
    decode,
    like_of,
    usable_for_experts,
)
from mxtensor._checkpoint.schemes.groups import own_formats
from mxtensor._formats import FP8, FP8_BLOCK, FP8_FORMATS, FP8_TENSOR, MXFP4, MXFP8, NVFP4, Format, takes_static_scale

MIXED = "MIXED_PRECISION"
FP8_STATIC = "FP8"
FP8_PER_TOKEN = "FP8_PER_CHANNEL_PER_TOKEN"
FP8_TILES = "FP8_PB_WO"
# The algorithms that are read.
RECIPES = {
    "NVFP4": Recipe(NVFP4, NVFP4),
    "W4A16_NVFP4": Recipe(NVFP4, None),
    "MXFP8": Recipe(MXFP8, MXFP8),
    "MXFP4": Recipe(MXFP4, MXFP4),
    "W4A16_MXFP4": Recipe(MXFP4, None),
    "W4A8_MXFP4_FP8": Recipe(MXFP4, FP8_TENSOR),
    FP8_STATIC: Recipe(FP8_TENSOR, FP8_TENSOR),
    FP8_PER_TOKEN: Recipe(FP8, FP8),
    FP8_TILES: Recipe(FP8_BLOCK, None),
    "FP8_BLOCK_SCALES": Recipe(FP8_BLOCK, FP8_BLOCK),
}
# Those that are written. Where ModelOpt has no name for dense activations, only config_groups tells of them.
ALGORITHMS = {
    Scheme(NVFP4, NVFP4, is_static=True): "NVFP4",
    Scheme(NVFP4, None): "W4A16_NVFP4",
    **{Scheme(MXFP8, inputs): "MXFP8" for inputs in (MXFP8, None)},
    **{Scheme(FP8_TENSOR, inputs, is_static=True): FP8_STATIC for inputs in (FP8, FP8_TENSOR)},
    # A matrix's one scale is repeated for each row, since the algorithm with a single one needs an input scale.
    **{Scheme(format, inputs): FP8_PER_TOKEN for format in (FP8, FP8_TENSOR) for inputs in (FP8, FP8_TENSOR, None)},
    **{Scheme(FP8_BLOCK, inputs): FP8_TILES for inputs in (FP8_BLOCK, None)},
}
PROJECTED_CACHES = ("self_attn", "mixer")  # In these, servers look for a KV cache's scales below the projections.


class ModelOpt(LinearLayout):
    name = method = "modelopt"
    formats = (NVFP4, MXFP8, *FP8_FORMATS)
    holds_cache = True
    global_name = "weight_scale_2"
    input_name = "input_scale"

    def read(self, stored: Stored) -> dict[str, Entry]:
        forms = {name: form for name in stored.ending("_weight_scale") if (form := _stack_form(stored, name))}
        return super().read(stored) | {name: _stack(stored, name, form) for name, form in forms.items()}

    def activations(self, stored: Stored, modules: Mapping[str, Format]) -> dict[str, Format | None]:
        default = _algorithm(stored.settings)
        layers = stored.settings["quantized_layers"] if default == MIXED else {}
        for algorithm in map(_algorithm, layers.values()) if layers else [default]:
            if algorithm not in RECIPES:
                raise stored.unknown_scheme("quant_algo", algorithm)
        calibrated = {like_of(module) for module in stored.ending(".input_scale")}
        return {
            module: _activations(stored, module, format, like_of(module) in calibrated)
            for module, format in modules.items()
        }

    def fp8_activations(self, stored: Stored, module: str, format: Format) -> Format | None:
        recipe = RECIPES.get(_algorithm_of(stored, module))
        return recipe.activations if recipe and recipe.format in (FP8, FP8_BLOCK) else None

    def has_static_fp8_inputs(self, stored: Stored, module: str) -> bool:
        recipe = RECIPES.get(_algorithm_of(stored, module))
        return recipe is None or recipe.format not in (FP8, FP8_BLOCK)

    def fp8_scale_shape(self, form: Form) -> tuple[int, ...]:
        if form.format != FP8_BLOCK:
            return self.scalar if form.static_input else form.rows
        down, across = super().fp8_scale_shape(form)
        return down, 1, across, 1

    def serves_input_scale(self, form: Form, is_expert: bool) -> bool:
        return form.format != FP8

    def check(self, name: str, form: Form) -> None:
        super().check(name, form)
        if (form.format, form.activations, form.static_input) not in ALGORITHMS:
            inputs = " with a calibrated input scale" if form.static_input else ""
            other = "; choose fp8_tensor, or" if form.static_input and form.format == FP8 else ";"
            raise ValueError(f"modelopt has no scheme for {name}, which is {form.recipe}{inputs}{other} {OWN_LAYOUT}")

    def cache_entries(self, cache: CacheScales) -> dict[str, Entry]:
        def module(layer: str, role: str) -> str:
            return f"{layer}.{role}_proj" if role != "q" and layer.endswith(PROJECTED_CACHES) else cache_module(layer)

        return {
            f"{module(layer, role)}.{role}_scale": Entry.of_scales([max(values)], self.scalar)
            for layer, roles in cache.items()
            for role, values in roles.items()
        }

    def describe(self, modules: Modules) -> dict[str, Any]:
        schemes = modules.groups()
        groups = {
            group: {**_arguments(scheme), "targets": names if len(schemes) > 1 else ["Linear"]}
            for group, (scheme, names) in schemes.items()
        }
        settings = {"quant_method": self.method, "producer": _producer(), **_algorithms(modules)}
        settings |= {"config_groups": groups, "ignore": modules.dense}
        if modules.cache is not None:
            settings["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
        return settings | own_formats({group: scheme[:2] for group, (scheme, _) in schemes.items()})

    def extra_files(self, modules: Modules) -> dict[str, Any]:
        cache = None if modules.cache is None else "FP8"
        settings = {**_algorithms(modules), "kv_cache_quant_algo": cache, "exclude_modules": modules.dense}
        return {"hf_quant_config.json": {"producer": _producer(), "quantization": settings}}

    def remarks(self, modules: Modules) -> list[str]:
        notes = [
            f"modelopt has no weight-only {str(format).upper()} scheme, "
            "so other loaders will quantize the activations too"
            for format, activations in modules.packed
            if activations is None and format in (MXFP8, FP8, FP8_TENSOR)
        ]
        if any(len(values) > 1 for roles in (modules.cache or {}).values() for values in roles.values()):
            notes.append("modelopt has one KV cache scale for all of a layer's heads, so each takes the largest")
        return notes


def _algorithm(entry: Any) -> str:
    return str(entry["quant_algo"] if isinstance(entry, dict) else entry).upper()


def _algorithm_of(stored: Stored, module: str) -> str:
    """A layer's own, or that of the nearest module above it that is listed, or else the checkpoint's."""
    layers = stored.settings.get("quantized_layers") or {}
    while module and module not in layers:
        module = module.rpartition(".")[0]
    return _algorithm(layers.get(module, stored.settings))


def _activations(stored: Stored, module: str, format: Format, has_input_scale: bool) -> Format | None:
    """Those of a block-scaled layer. Older exports give a layer with dense activations no algorithm of its own."""
    algorithm = _algorithm_of(stored, module)
    recipe = RECIPES.get(algorithm)
    inputs = recipe.activations if recipe and recipe.format == format else format
    if takes_static_scale(inputs) and not has_input_scale:
        return None
    group = stored.groups.schemes.get(stored.groups.targeting(module) or "", {})
    is_weight_only = "weights" in group and not group.get("input_activations")
    is_listed = algorithm != _algorithm(stored.settings)
    return None if is_weight_only and not (is_listed and has_input_scale) else inputs


def _stack_form(stored: Stored, name: str) -> Form | None:
    """That of block-scaled experts which are stored as the model holds them. Llama 4's are (experts, in, out)."""
    if name not in stored.unclaimed:
        return None
    codes = stored.unclaimed[name].form
    scale = stored.unclaimed[f"{name}_weight_scale"].form
    if scale.dtype.itemsize != 1 or not len(codes.shape) == len(scale.shape) == 3:
        return None
    if codes.dtype == MXFP8.element.dtype:
        format = MXFP8
    else:
        format = NVFP4 if scale.dtype == NVFP4.scale.dtype or f"{name}_weight_scale_2" in stored.unclaimed else MXFP4
    axis = 1 if scale.shape[2] == codes.shape[2] else 2
    shape = tuple(size * 8 // format.element.bits if dim == axis else size for dim, size in enumerate(codes.shape))
    activations = _activations(stored, name, format, f"{name}_input_scale" in stored.unclaimed)
    return Form(shape, stored.dtype, format, axis, activations, takes_static_scale(activations))


def _stack(stored: Stored, name: str, form: Form) -> Entry:
    assert form.format is not None

    def claim(role: str, stored_name: str, dtype: torch.dtype) -> Entry:
        part = form.parts()[role]._replace(dtype=dtype)
        entry = stored.claim_field(Field(stored_name, part.transposed() if form.axis == 1 else part), name)
        return entry.transposed() if form.axis == 1 else entry

    parts = {
        "data": claim("data", name, form.format.element.dtype),
        "scale": claim("scale", f"{name}_weight_scale", form.format.scale.dtype),
    }
    if form.format.has_global_scale:
        parts["global_scale"] = stored.claim(f"{name}_weight_scale_2", name)
    inputs = stored.unclaimed.pop(f"{name}_input_scale", None)
    if inputs is not None and form.static_input:
        parts["input_scale"] = usable_for_experts(name, inputs, stored.notes)

    def read() -> Tensor:
        return decode(f"{name} in {stored.path}", form, **{role: part.read() for role, part in parts.items()})

    return Entry(form, read, tuple(each for part in parts.values() for each in part.stored))


def _producer() -> dict[str, str]:
    # Loaders recognise the layout by this name.
    return {"name": "modelopt", "version": f"0+mxtensor.{mxtensor.__version__}"}


def _arguments(scheme: Scheme) -> dict[str, Any]:
    algorithm = ALGORITHMS[scheme]
    weights: dict[str, Any] = {"type": "float", "num_bits": scheme.format.element.bits}
    inputs = dict(weights)
    if algorithm == FP8_PER_TOKEN:
        weights["strategy"] = "channel"
        inputs["strategy"] = "token"
    elif algorithm == FP8_TILES:
        weights |= {"strategy": "block", "block_structure": list(FP8_BLOCK.block_shape)}
        inputs |= {"strategy": "group", "group_size": FP8_BLOCK.block}
    elif algorithm != FP8_STATIC:
        weights["group_size"] = inputs["group_size"] = scheme.format.block
    activations = {"input_activations": inputs | {"dynamic": not scheme.is_static}} if scheme.activations else {}
    return {**activations, "weights": weights | {"dynamic": False}}


def _algorithms(modules: Modules) -> dict[str, Any]:
    def record(scheme: Scheme) -> dict[str, Any]:
        blocks = {"group_size": scheme.format.block} if scheme.format.scale.bits else {}
        return {"quant_algo": ALGORITHMS[scheme], **blocks}

    groups = [(record(scheme), names) for scheme, names in modules.groups().values()]
    if len(groups) == 1:
        return groups[0][0]
    return {"quant_algo": MIXED, "quantized_layers": {name: record for record, names in groups for name in names}}
