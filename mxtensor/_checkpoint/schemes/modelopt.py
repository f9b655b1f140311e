"""NVIDIA Model Optimizer's Hugging Face export."""

from collections.abc import Mapping
from typing import Any

import mxtensor
from mxtensor._checkpoint.entries import Form
from mxtensor._checkpoint.schemes.base import OWN_LAYOUT, LinearLayout, Modules, Recipe, Stored
from mxtensor._formats import FP8, MXFP8, NVFP4, Format, takes_static_scale

ALGORITHMS = {
    Recipe(NVFP4, NVFP4): "NVFP4",
    Recipe(NVFP4, None): "W4A16_NVFP4",
    Recipe(MXFP8, MXFP8): "MXFP8",
    Recipe(MXFP8, None): "MXFP8",  # ModelOpt has no name for it; only config_groups tells the two apart.
}
MIXED = "MIXED_PRECISION"
FP8_PER_TOKEN = "FP8_PER_CHANNEL_PER_TOKEN"
PLAIN_FP8 = ("FP8", "FP8_PB_WO", FP8_PER_TOKEN)


class ModelOpt(LinearLayout):
    name = method = "modelopt"
    formats = (NVFP4, MXFP8)
    global_name = "weight_scale_2"
    input_name = "input_scale"

    def activations(self, stored: Stored, modules: Mapping[str, Format]) -> dict[str, Format | None]:
        settings = stored.settings
        default = _algorithm(settings)
        by_layer = {
            layer: _algorithm(entry)
            for layer, entry in (settings["quantized_layers"] if default == MIXED else {}).items()
        }
        for algorithm in by_layer.values() or [default]:
            if algorithm not in (*ALGORITHMS.values(), *PLAIN_FP8):
                raise stored.unknown_scheme("quant_algo", algorithm)
        groups = (settings.get("config_groups") or {}).values()
        weight_only = {target for group in groups if not group.get("input_activations") for target in group["targets"]}

        def choose(module: str, format: Format) -> Format | None:
            if takes_static_scale(format):
                is_weight_only = by_layer.get(module, default) == ALGORITHMS[Recipe(format, None)]
                return None if is_weight_only or f"{module}.input_scale" not in stored.unclaimed else format
            return None if module in weight_only or "Linear" in weight_only else format

        return {module: choose(module, format) for module, format in modules.items()}

    def fp8_activations(self, stored: Stored, module: str, format: Format) -> Format | None:
        entry = (stored.settings.get("quantized_layers") or {}).get(module, stored.settings)
        return FP8 if _algorithm(entry) == FP8_PER_TOKEN else None

    def check(self, name: str, form: Form) -> None:
        super().check(name, form)
        if (form.format, form.activations) not in ALGORITHMS:
            raise ValueError(f"modelopt has no scheme for {name}, which is {form.recipe}; {OWN_LAYOUT}")

    def describe(self, modules: Modules) -> dict[str, Any]:
        groups = {}
        for index, (recipe, names) in enumerate(modules.packed.items()):
            weights = {"type": "float", "num_bits": recipe.format.element.bits, "group_size": recipe.format.block}
            inputs = (
                {"input_activations": {**weights, "dynamic": not takes_static_scale(recipe.format)}}
                if recipe.activations
                else {}
            )
            targets = names if len(modules.packed) > 1 else ["Linear"]
            groups[f"group_{index}"] = {**inputs, "weights": {**weights, "dynamic": False}, "targets": targets}
        common = {"quant_method": self.method, "producer": _producer(), **_algorithms(modules)}
        return {**common, "config_groups": groups, "ignore": modules.dense}

    def extra_files(self, modules: Modules) -> dict[str, Any]:
        settings = {**_algorithms(modules), "kv_cache_quant_algo": None, "exclude_modules": modules.dense}
        return {"hf_quant_config.json": {"producer": _producer(), "quantization": settings}}

    def remarks(self, modules: Modules) -> list[str]:
        if Recipe(MXFP8, None) not in modules.packed:
            return []
        return ["modelopt has no weight-only MXFP8 scheme, so other loaders will quantize the activations too"]


def _algorithm(entry: Any) -> str:
    return str(entry["quant_algo"] if isinstance(entry, dict) else entry).upper()


def _producer() -> dict[str, str]:
    # Loaders recognise the layout by this name.
    return {"name": "modelopt", "version": f"0+mxtensor.{mxtensor.__version__}"}


def _algorithms(modules: Modules) -> dict[str, Any]:
    schemes = {
        recipe: {"quant_algo": ALGORITHMS[recipe], "group_size": recipe.format.block} for recipe in modules.packed
    }
    if len(schemes) == 1:
        return schemes.popitem()[1]
    layers = {name: schemes[recipe] for recipe, names in modules.packed.items() for name in names}
    return {"quant_algo": MIXED, "quantized_layers": layers}
