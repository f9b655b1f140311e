"""Intel AutoRound's own export, for reading. It has the tensors of compressed-tensors, and settings of its own."""

import re
from collections.abc import Mapping
from typing import Any

from mxtensor._checkpoint.entries import Entry
from mxtensor._checkpoint.schemes.base import LinearLayout, Stored
from mxtensor._checkpoint.schemes.compressed_tensors import CompressedTensors
from mxtensor._formats import FP8, FP8_BLOCK, MXFP4, MXFP8, NVFP4, Format

# A data type may add how its scales were chosen, which plays no part in decoding.
DATA_TYPES = {
    MXFP4: re.compile(r"mx_fp(4(e2m1)?)?(_rceil\w*)?"),
    MXFP8: re.compile(r"mx_fp(8(e4m3)?)?(_rceil\w*)?"),
    NVFP4: re.compile(r"nv_fp4?(_with_static_gs)?"),
}
ROTATIONS = ("rotation_config", "spinquant_config", "hadamard_config")


class AutoRound(LinearLayout):
    name = method = "auto-round"
    divides = CompressedTensors.divides
    packed_name = CompressedTensors.packed_name
    global_name = CompressedTensors.global_name
    input_name = CompressedTensors.input_name
    scalar = CompressedTensors.scalar

    def read(self, stored: Stored) -> dict[str, Entry]:
        for key in ROTATIONS:
            if stored.settings.get(key):
                raise stored.unknown_scheme(key, "rotations that must run with the model")
        for leaf in (".qweight", ".weight_zp"):
            for module in stored.ending(leaf):
                raise stored.unknown_scheme(module, "AutoRound's integers or zero points")
        return super().read(stored)

    def activations(self, stored: Stored, modules: Mapping[str, Format]) -> dict[str, Format | None]:
        def choose(module: str, format: Format) -> Format | None:
            scheme = _scheme(stored, module)
            if (declared := _format(stored, module, scheme, "")) != format:
                raise ValueError(f"{module} in {stored.path} is stored as {format}, but config.json says {declared}")
            return _format(stored, module, scheme, "act_") if _quantizes_inputs(scheme) else None

        return {module: choose(module, format) for module, format in modules.items()}

    def fp8_activations(self, stored: Stored, module: str, format: Format) -> Format | None:
        scheme = _scheme(stored, module)
        if not _quantizes_inputs(scheme) or not scheme.get("act_dynamic", True):
            return None
        return FP8_BLOCK if scheme.get("act_group_size") == FP8_BLOCK.block else FP8


def _scheme(stored: Stored, module: str) -> dict[str, Any]:
    """The model's settings, under the layer's own. A name wins over a pattern, and then the first pattern."""
    layers = stored.settings.get("extra_config") or {}
    key = module if module in layers else next((key for key in layers if layers[key] and _matches(key, module)), None)
    return stored.settings | {name: value for name, value in layers.get(key, {}).items() if value is not None}


def _matches(key: str, module: str) -> bool:
    if key.replace(".", "_").isidentifier():  # `mlp.gate`, a router that stays dense, is not `mlp.gate_proj`.
        return f".{key}." in f".{module}."
    return re.search(key, module) is not None


def _quantizes_inputs(scheme: Mapping[str, Any]) -> bool:
    return (scheme.get("act_bits") or 16) <= 8


def _format(stored: Stored, module: str, scheme: Mapping[str, Any], prefix: str) -> Format:
    data_type = scheme.get(f"{prefix}data_type", scheme.get("data_type", "int"))
    bits = scheme.get(f"{prefix}bits")
    block = scheme.get(f"{prefix}group_size", scheme.get("group_size"))
    for format, pattern in DATA_TYPES.items():
        if pattern.fullmatch(data_type) and (bits, block) == (format.element.bits, format.block):
            return format
    role = "activations" if prefix else "weights"
    raise stored.unknown_scheme(module, f"{role} of {data_type}, with {bits} bits in groups of {block}")
