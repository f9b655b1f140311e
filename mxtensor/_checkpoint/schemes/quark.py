"""AMD Quark's MXFP4 export, for reading."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from mxtensor._checkpoint.schemes.base import LinearLayout, Stored
from mxtensor._formats import FP8, FP8_BLOCK, MXFP4, MXFP6_E2M3, MXFP6_E3M2, MXFP8, Format

ELEMENTS = {"fp4": MXFP4, "fp6_e2m3": MXFP6_E2M3, "fp6_e3m2": MXFP6_E3M2, "fp8_e4m3": MXFP8}


class Quark(LinearLayout):
    name = method = "quark"

    def activations(self, stored: Stored, modules: Mapping[str, Format]) -> dict[str, Format | None]:
        settings = stored.settings
        if (weight_format := settings["export"]["weight_format"]) != "real_quantized":
            raise stored.unknown_scheme("export.weight_format", weight_format)
        if any(step.get("online_r1_rotation") or step.get("r4") for step in settings.get("algo_config") or []):
            raise stored.unknown_scheme("algo_config", "rotations that must run with the model")

        def choose(module: str, format: Format) -> Format | None:
            scheme = _scheme(stored, module)
            if _format(stored, module, scheme["weight"]) != format:
                raise stored.unknown_scheme(module, f"weights of {scheme['weight']['dtype']}")
            return _format(stored, module, scheme["input_tensors"]) if scheme.get("input_tensors") else None

        return {module: choose(module, format) for module, format in modules.items()}

    def fp8_activations(self, stored: Stored, module: str, format: Format) -> Format | None:
        match _scheme(stored, module).get("input_tensors"):
            case {"dtype": "fp8_e4m3", "is_dynamic": True} as inputs:
                return FP8_BLOCK if inputs.get("group_size") == FP8_BLOCK.block else FP8
        return None


def _scheme(stored: Stored, module: str) -> Any:
    settings = stored.settings
    by_name = settings.get("layer_quant_config") or {}
    default = (settings.get("layer_type_quant_config") or {}).get("Linear", settings["global_quant_config"])
    return next((scheme for pattern, scheme in by_name.items() if fnmatchcase(module, pattern)), default)


def _format(stored: Stored, module: str, facts: Any) -> Format:
    match facts:
        case {"dtype": str(element), "group_size": 32, "scale_format": "e8m0"} if element in ELEMENTS:
            return ELEMENTS[element]
        case {"dtype": element, "qscheme": scheme}:
            raise stored.unknown_scheme(module, f"{element}, {scheme}")
    raise stored.unknown_scheme(module, "quantization in several stages")
