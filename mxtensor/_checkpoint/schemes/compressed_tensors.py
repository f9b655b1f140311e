"""compressed-tensors, which llm-compressor writes and vLLM serves."""

import re
from collections.abc import Mapping
from typing import Any

from mxtensor._checkpoint.entries import Entry, Form
from mxtensor._checkpoint.schemes.base import OWN_LAYOUT, CacheScales, LinearLayout, Modules, Recipe, Scheme, Stored
from mxtensor._checkpoint.schemes.groups import own_formats
from mxtensor._formats import FP8, FP8_BLOCK, FP8_FORMATS, FP8_TENSOR, MXFP4, MXFP8, NVFP4, Format

COMPRESSORS = {NVFP4: "nvfp4-pack-quantized", MXFP4: "mxfp4-pack-quantized", MXFP8: "mxfp8-quantized"}
E4M3 = {"type": "float", "num_bits": 8, "symmetric": True}
FP8_WEIGHTS: dict[Format, dict[str, Any]] = {
    FP8: {"strategy": "channel"},
    FP8_TENSOR: {"strategy": "tensor"},
    FP8_BLOCK: {"strategy": "block", "block_structure": list(FP8_BLOCK.block_shape)},
}


class CompressedTensors(LinearLayout):
    name = method = "compressed-tensors"
    formats = (*COMPRESSORS, *FP8_FORMATS)
    holds_cache = True
    divides = True
    packed_name = "weight_packed"
    global_name = "weight_global_scale"
    input_name = "input_global_scale"
    scalar = (1,)

    def activations(self, stored: Stored, modules: Mapping[str, Format]) -> dict[str, Format | None]:
        settings = stored.settings
        if settings.get("transform_config"):
            raise stored.unknown_scheme("transform_config", "rotations that must run with the model")
        if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise stored.unknown_scheme("sparsity_config", settings["sparsity_config"]["format"])
        recipes = {name: _recipe(stored, name, group) for name, group in settings["config_groups"].items()}

        def choose(module: str, format: Format) -> Format | None:
            alike = {name: recipe.activations for name, recipe in recipes.items() if recipe and recipe.format == format}
            if not alike:
                raise ValueError(f"{module} in {stored.path} is stored as {format}, which no group in config.json is")
            return alike[stored.groups.best(module, alike)]

        return {module: choose(module, format) for module, format in modules.items()}

    def fp8_activations(self, stored: Stored, module: str, format: Format) -> Format | None:
        inputs = _fp8_inputs(stored, module)
        return _activations(inputs) if inputs and inputs.get("dynamic") else None

    def has_static_fp8_inputs(self, stored: Stored, module: str) -> bool:
        inputs = _fp8_inputs(stored, module)
        return inputs is not None and not inputs.get("dynamic")

    def serves_input_scale(self, form: Form, is_expert: bool) -> bool:
        return not (is_expert and form.format == FP8 and form.activations in FP8_FORMATS)

    def check(self, name: str, form: Form) -> None:
        super().check(name, form)
        if form.format in FP8_FORMATS:
            is_known = form.activations in (None, *FP8_FORMATS)
        else:
            is_known = form.activations not in FP8_FORMATS or (form.format == MXFP4 and not form.static_input)
        if not is_known:
            raise ValueError(f"{self.name} has no scheme for {name}, which is {form.recipe}; {OWN_LAYOUT}")

    def cache_entries(self, cache: CacheScales) -> dict[str, Entry]:
        entries = super().cache_entries(cache)
        if not _by_head(cache):
            return entries
        return {name: Entry.of(entry.read()[:, None, None]) for name, entry in entries.items()}

    def describe(self, modules: Modules) -> dict[str, Any]:
        schemes = modules.groups()
        groups = {
            group: {
                "targets": _targets(names, modules, is_alone=len(schemes) == 1),
                "format": _compressor(scheme),
                "weights": _weight_arguments(scheme.format),
                "input_activations": _input_arguments(scheme),
                "output_activations": None,
            }
            for group, (scheme, names) in schemes.items()
        }
        compressors = {_compressor(scheme) for scheme, _ in schemes.values()}
        return {
            "quant_method": self.method,
            "format": compressors.pop() if len(compressors) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": [f"re:{re.escape(name[:-1])}.*" if name.endswith(".*") else name for name in modules.dense],
            "kv_cache_scheme": None if modules.cache is None else _cache_arguments(modules.cache),
            **own_formats({group: scheme[:2] for group, (scheme, _) in schemes.items()}),
        }


def _targets(names: list[str], modules: Modules, is_alone: bool) -> list[str]:
    """A server's head is no `Linear`, and may lie inside a language model of the server's own making."""
    heads = [head for head in modules.heads if head in names]
    inside = dict.fromkeys(rf"re:.*\.{re.escape(head.rpartition('.')[2])}$" for head in heads)
    return [*(["Linear", *modules.unusual, *heads] if is_alone else names), *inside]


def _compressor(scheme: Scheme) -> str:
    return COMPRESSORS.get(scheme.format, "float-quantized" if scheme.activations else "naive-quantized")


def _weight_arguments(format: Format) -> dict[str, Any]:
    if format in FP8_FORMATS:
        return {**E4M3, **FP8_WEIGHTS[format], "dynamic": False}
    return _block_arguments(format, dynamic=False)


def _input_arguments(scheme: Scheme) -> dict[str, Any] | None:
    if scheme.activations not in FP8_FORMATS:
        return None if scheme.activations is None else _block_arguments(scheme.activations, dynamic=True)
    if scheme.activations == FP8_BLOCK:
        return {**E4M3, "strategy": "group", "group_size": FP8_BLOCK.block, "dynamic": True}
    return {**E4M3, "strategy": "tensor" if scheme.is_static else "token", "dynamic": not scheme.is_static}


def _block_arguments(format: Format, dynamic: bool) -> dict[str, Any]:
    two_level = format.has_global_scale
    return {
        "type": "float",
        "num_bits": format.element.bits,
        "symmetric": True,
        "strategy": "tensor_group" if two_level else "group",
        "group_size": format.block,
        "scale_dtype": "torch.float8_e4m3fn" if two_level else "torch.uint8",
        "dynamic": "local" if dynamic and two_level else dynamic,
    }


def _by_head(cache: CacheScales) -> bool:
    return any(len(values) > 1 for roles in cache.values() for values in roles.values())


def _cache_arguments(cache: CacheScales) -> dict[str, Any]:
    return {**E4M3, "strategy": "attn_head" if _by_head(cache) else "tensor", "dynamic": False}


def _format(arguments: Mapping[str, Any]) -> Format | None:
    facts = arguments.get("type"), arguments.get("num_bits"), arguments.get("group_size")
    return next((format for format in COMPRESSORS if facts == ("float", format.element.bits, format.block)), None)


def _is_plain_fp8(arguments: Mapping[str, Any]) -> bool:
    return not _format(arguments) and (arguments.get("type"), arguments.get("num_bits")) == ("float", 8)


def _activations(inputs: Mapping[str, Any]) -> Format | None:
    if not _is_plain_fp8(inputs):
        return _format(inputs)
    if inputs.get("group_size") == FP8_BLOCK.block:
        return FP8_BLOCK
    return FP8 if inputs.get("dynamic") else FP8_TENSOR


def _fp8_inputs(stored: Stored, module: str) -> Mapping[str, Any] | None:
    """The settings of a layer's activations, where it is plain FP8 on either side."""
    groups = stored.groups.schemes
    sides = {name: filter(None, map(group.get, ("weights", "input_activations"))) for name, group in groups.items()}
    names = [name for name in groups if groups[name].get("weights") and any(map(_is_plain_fp8, sides[name]))]
    inputs = groups[stored.groups.best(module, names)].get("input_activations") if names else None
    return inputs if inputs and _activations(inputs) else None


def _recipe(stored: Stored, name: str, group: Mapping[str, Any]) -> Recipe | None:
    """A group's formats; None for plain FP8 weights, which fp8.py reads."""
    weights, inputs = group.get("weights"), group.get("input_activations")
    if not weights or _is_plain_fp8(weights):
        return None
    for role, arguments, format_of in (("weights", weights, _format), ("activations", inputs, _activations)):
        if arguments and not (format_of(arguments) and arguments.get("symmetric", True)):
            facts = ", ".join(f"{key} {arguments.get(key)}" for key in ("type", "num_bits", "group_size", "symmetric"))
            raise stored.unknown_scheme(f"{name} in config.json", f"{role} of {facts}")
    format = _format(weights)
    assert format is not None
    return Recipe(format, _activations(inputs) if inputs else None)
