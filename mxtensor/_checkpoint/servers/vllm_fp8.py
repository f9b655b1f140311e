"""What vLLM 0.35 needs of FP8 layers and an FP8 KV cache."""

from collections.abc import Iterator

from mxtensor._checkpoint.entries import Form
from mxtensor._checkpoint.servers.base import Export
from mxtensor._formats import FP8, FP8_BLOCK, FP8_FORMATS, FP8_TENSOR
from mxtensor._model.families import EXPERT_NUMBER
from mxtensor._model.fused import fused_sets
from mxtensor._quantization.calibration.kv_cache import caching_layers, is_latent

TILE = FP8_BLOCK.block
STATIC = "fp8_tensor with calibrated fp8 activations"


def faults(export: Export) -> Iterator[str]:
    forms = {name: entry.form for name, entry in export.entries.items() if entry.form.format in FP8_FORMATS}
    is_modelopt = export.layout.name == "modelopt"
    found: dict[str, str] = {}  # The first layer with each fault.
    for name, form in forms.items():
        place = export.names.place(export.origins[name])
        is_expert = EXPERT_NUMBER.search(name) or (place and export.names.holds_experts(place.name))
        if fault := (_with_experts if is_expert else _with_a_layer)(form, is_modelopt):
            found.setdefault(fault, name)
    for members in fused_sets(name for name, form in forms.items() if form.format == FP8_BLOCK):
        # It lays their scales end to end. Only the last may have part of a tile, and which that is varies.
        ragged = [name for name in members if forms[name].shape[0] % TILE]
        if len(members) > 1 and ragged and not (len(ragged) == 1 and "kv_a_proj" in ragged[0]):
            found.setdefault(f"fused fp8_block layers whose outputs are no multiple of {TILE}; use fp8", ragged[0])
    for fault, name in found.items():
        what, _, remedy = fault.partition("; ")
        yield f"vLLM cannot load {what}, such as {name}; {remedy}"


def _with_a_layer(form: Form, is_modelopt: bool) -> str | None:
    if form.format == FP8_BLOCK and form.static_input:
        return "fp8_block weights with a calibrated input scale; use fp8_block activations"
    if form.format == FP8_BLOCK and is_modelopt and form.length % TILE:
        return f"ModelOpt's fp8_block layers whose inputs are no multiple of {TILE}; use fp8"
    if form.format == FP8_BLOCK and not is_modelopt and form.activations is None:
        return "fp8_block weights with dense activations; give --activations fp8_block"
    return None


def _with_experts(form: Form, is_modelopt: bool) -> str | None:
    if form.format == FP8_TENSOR and form.static_input:
        return None
    if is_modelopt:
        return f"ModelOpt's FP8 experts other than {STATIC}; write --to compressed-tensors"
    if form.activations is None:
        return "FP8 experts with dense activations; give --activations too"
    if form.format == FP8_BLOCK:
        ragged = f"fp8_block experts whose sizes are no multiple of {TILE}; use fp8"
        return ragged if any(size % TILE for size in form.shape) else _with_a_layer(form, is_modelopt)
    if form.format == FP8_TENSOR or form.static_input or form.activations == FP8_BLOCK:
        return f"{form.recipe} experts scaled in this way; use fp8 with dynamic fp8 activations, or {STATIC}"
    return None


def differences(export: Export) -> Iterator[str]:
    for format, activations in export.modules.packed:
        if format in FP8_FORMATS and activations and (format == FP8_BLOCK) != (activations == FP8_BLOCK):
            served = FP8_BLOCK if format == FP8_BLOCK else FP8
            yield f"vLLM gives {format} weights {served} activations, and not {activations}"
        elif format == FP8_BLOCK and activations is None and export.layout.name == "modelopt":
            yield "vLLM has no weight-only fp8_block in this layout: it quantizes these layers' activations too"
    if export.modules.cache is not None:
        yield "vLLM keeps its KV cache in FP8, which mxtensor.load does not"
        if any(map(is_latent, caching_layers(export.names.model).values())):
            # Its loader renames them twice, and no stored name comes out as that of the parameter.
            yield "vLLM 0.35 does not load the KV cache scales of latent attention: it warns, and takes 1 for each"


def arguments(export: Export) -> list[str]:
    """For `vllm serve`, which does not always follow the checkpoint's settings by itself."""
    return [] if export.modules.cache is None else ["--kv-cache-dtype", "fp8"]
