"""compressed-tensors, which llm-compressor writes and vLLM serves."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from mxtensor._checkpoint.schemes.base import LinearLayout, Modules, Recipe, Stored
from mxtensor._formats import FP8, FP8_BLOCK, MXFP4, MXFP8, NVFP4, Format

COMPRESSORS = {NVFP4: "nvfp4-pack-quantized", MXFP4: "mxfp4-pack-quantized", MXFP8: "mxfp8-quantized"}


class CompressedTensors(LinearLayout):
    name = method = "compressed-tensors"
    formats = tuple(COMPRESSORS)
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
            return alike[_group_of(stored, module, alike)]

        return {module: choose(module, format) for module, format in modules.items()}

    def fp8_activations(self, stored: Stored, module: str, format: Format) -> Format | None:
        groups = stored.settings["config_groups"]
        plain = [name for name, group in groups.items() if group.get("weights") and not _recipe(stored, name, group)]
        inputs = groups[_group_of(stored, module, plain)].get("input_activations") if plain else None
        if not inputs or not inputs.get("dynamic") or (inputs.get("type"), inputs.get("num_bits")) != ("float", 8):
            return None
        return FP8_BLOCK if inputs.get("group_size") == FP8_BLOCK.block else FP8

    def describe(self, modules: Modules) -> dict[str, Any]:
        groups = {
            f"group_{index}": {
                "targets": names if len(modules.packed) > 1 else ["Linear", *modules.unusual],
                "format": COMPRESSORS[recipe.format],
                "weights": _arguments(recipe.format, dynamic=False),
                "input_activations": recipe.activations and _arguments(recipe.activations, dynamic=True),
                "output_activations": None,
            }
            for index, (recipe, names) in enumerate(modules.packed.items())
        }
        compressors = {COMPRESSORS[recipe.format] for recipe in modules.packed}
        return {
            "quant_method": self.method,
            "format": compressors.pop() if len(compressors) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": [f"re:{re.escape(name[:-1])}.*" if name.endswith(".*") else name for name in modules.dense],
            "kv_cache_scheme": None,
        }


def _group_of(stored: Stored, module: str, names: Iterable[str]) -> str:
    """As in compressed-tensors, a name wins over a pattern, a pattern over a class, and then the first group."""

    def rank(name: str) -> tuple[bool, bool, bool]:
        targets = stored.settings["config_groups"][name]["targets"]
        is_matched = any(re.match(target[3:], module) for target in targets if target.startswith("re:"))
        return module in targets, is_matched, "Linear" in targets

    return max(names, key=rank)


def _arguments(format: Format, dynamic: bool) -> dict[str, Any]:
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


def _format(arguments: Mapping[str, Any]) -> Format | None:
    facts = arguments.get("type"), arguments.get("num_bits"), arguments.get("group_size")
    return next((format for format in COMPRESSORS if facts == ("float", format.element.bits, format.block)), None)


def _recipe(stored: Stored, name: str, group: Mapping[str, Any]) -> Recipe | None:
    """A group's formats; None for plain FP8, which fp8.py reads."""
    weights, inputs = group.get("weights"), group.get("input_activations")
    if not weights or (not _format(weights) and (weights.get("type"), weights.get("num_bits")) == ("float", 8)):
        return None
    for role, arguments in (("weights", weights), ("activations", inputs)):
        if arguments and not (_format(arguments) and arguments.get("symmetric", True)):
            facts = ", ".join(f"{key} {arguments.get(key)}" for key in ("type", "num_bits", "group_size", "symmetric"))
            raise stored.unknown_scheme(f"{name} in config.json", f"{role} of {facts}")
    format = _format(weights)
    assert format is not None
    return Recipe(format, _format(inputs) if inputs else None)
