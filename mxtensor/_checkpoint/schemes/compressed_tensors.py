"""compressed-tensors, which llm-compressor writes and vLLM serves."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from mxtensor._checkpoint.schemes.base import LinearLayout, Modules, Recipe, Stored
from mxtensor._formats import MXFP4, MXFP8, NVFP4, Format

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
        groups = [
            (recipe, set(group["targets"]))
            for name, group in settings["config_groups"].items()
            if (recipe := _recipe(stored, name, group))
        ]
        patterns = [[target[3:] for target in targets if target.startswith("re:")] for _, targets in groups]

        def choose(module: str, format: Format) -> Format | None:
            # As in compressed-tensors, a name wins over a pattern, and a pattern over a class.
            ranks = {
                (module in targets, any(re.match(p, module) for p in regexes), "Linear" in targets, -index): recipe
                for index, ((recipe, targets), regexes) in enumerate(zip(groups, patterns, strict=True))
                if recipe.format == format
            }
            if not ranks:
                raise ValueError(f"{module} in {stored.path} is stored as {format}, which no group in config.json is")
            return ranks[max(ranks)].activations

        return {module: choose(module, format) for module, format in modules.items()}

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
    """A group's formats; None for plain FP8, which is decoded to dense weights."""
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
