"""torchao's safetensors files, for reading. It needs no torchao."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mxtensor._checkpoint.entries import DTYPES_BY_NAME, Entry, Form
from mxtensor._checkpoint.files.containers import parse_json
from mxtensor._checkpoint.schemes.base import Layout, Stored, decode
from mxtensor._formats import MXFP4, MXFP6_E2M3, MXFP6_E3M2, MXFP8, MXFP8_E5M2, NVFP4, Format, takes_static_scale
from mxtensor._layouts import CANONICAL, LAYOUTS, SWIZZLED, pack_codes, unswizzle_scales

ELEMENTS = {
    "float4_e2m1fn_x2": MXFP4,
    "fp6_e2m3": MXFP6_E2M3,
    "fp6_e3m2": MXFP6_E3M2,
    "float8_e4m3fn": MXFP8,
    "float8_e5m2": MXFP8_E5M2,
}


class TorchAO(Layout):
    name = method = "torchao"

    def read(self, stored: Stored) -> dict[str, Entry]:
        texts = {name: text for metadata in stored.metadata for name, text in metadata.items() if '"_type"' in text}
        records = {
            name: parse_json(text, f"the description of {name} in {stored.path}") for name, text in texts.items()
        }
        return {name: _entry(stored, name, record) for name, record in records.items() if record["_type"] != "Tensor"}


def _plain(value: Any) -> Any:
    return value["_data"] if isinstance(value, dict) else value


def _format(stored: Stored, name: str, kind: str, facts: Mapping[str, Any]) -> Format:
    format = {"NVFP4Tensor": NVFP4, "MXTensor": ELEMENTS.get(_plain(facts.get("elem_dtype")))}.get(kind)
    if format is None or facts["block_size"] != format.block:
        raise stored.unknown_scheme(name, f"{kind} with blocks of {facts.get('block_size')}")
    return format


def _entry(stored: Stored, name: str, record: Mapping[str, Any]) -> Entry:
    facts, inputs = record["_data"], _plain(record["_data"].get("act_quant_kwargs"))
    format = _format(stored, name, record["_type"], facts)
    module, _, leaf = name.rpartition(".")
    parts = {part: stored.claim(f"{module}._{leaf}_{part}", name) for part in record["_tensor_data_names"]}
    *rows, width = parts["qdata"].form.shape
    length = 2 * width if format.element.bits == 4 else width  # FP6 takes a byte an element there.
    swizzled = bool(facts.get("is_swizzled_scales"))
    expected = LAYOUTS[SWIZZLED if swizzled else CANONICAL].scale_shape(format, rows, length)
    if length % format.block or parts["scale"].form.nbytes != math.prod(expected):
        found = parts["scale"].form.shape
        raise ValueError(
            f"the scales of {name} in {stored.path} have shape {found}, which does not fit {(*rows, length)}"
        )
    for part in ("per_tensor_scale", "act_per_tensor_scale"):
        if part in parts and parts[part].form.values not in (1, math.prod(rows[:-1])):
            raise ValueError(f"the {part} of {name} in {stored.path} needs one value a matrix; the file is damaged")
    activations = _format(stored, name, record["_type"], inputs) if inputs else None
    static_input = takes_static_scale(activations) and not inputs.get("use_dynamic_per_tensor_scale")
    dtype = DTYPES_BY_NAME.get(_plain(facts["orig_dtype"]), stored.dtype)
    form = Form((*rows, length), dtype, format, len(rows), activations, static_input)

    def multiplier(part: str) -> Tensor:
        return parts[part].read() if part in parts else torch.ones((), device="cpu")

    def read() -> Tensor:
        data, scale = parts["qdata"].read(), parts["scale"].read().view(torch.uint8)
        return decode(
            f"{name} in {stored.path}",
            form,
            pack_codes(data, 6) if format.element.bits == 6 else data,
            unswizzle_scales(scale.reshape(expected), rows[-1], length // format.block) if swizzled else scale,
            multiplier("per_tensor_scale") if format.has_global_scale else None,
            multiplier("act_per_tensor_scale") if static_input else None,
        )

    return Entry(form, read, tuple(name for part in parts.values() for name in part.stored))
