"""The part of `convert` and `undo` that concerns a model that was packed already."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from mxtensor._model.offload import Offload
from mxtensor._model.weights import Role, Weight, find_weights
from mxtensor._quantization.choice import Filter, Matcher
from mxtensor._tensor import BlockScaledTensor
from mxtensor.training._held import held_at, hold, master_of, release

LEFT_DENSE = "the packed model has it dense; to quantize it too, convert again with an include for dense weights only"


def start_from_packed(model: nn.Module, report: Any, include: Filter, exclude: Filter) -> None:
    """Under a quantization-aware recipe, makes packed weights trainable, and settles every weight in `report`.

    If the call takes none that is packed, it does nothing.
    """
    if not report.recipe.quantization_aware:
        return
    weights = find_weights(model)
    included = Matcher("include", include, weights)
    excluded = Matcher("exclude", exclude, weights)
    wanted = [each for each in weights if not excluded.covers(each) and (not included.given or included.covers(each))]
    taken = [weight for weight in wanted if _packing_of(weight) is not None]
    if not taken:
        return
    if Offload(model).of(taken):
        raise ValueError("training needs the packed weights in memory, and some are offloaded; load without offloading")
    report.skipped |= {weight.name: LEFT_DENSE for weight in weights if weight.name not in report.skipped}
    default = None if any(_packing_of(weight).activations for weight in taken) else report.recipe.activations
    for weight in taken:
        if reason := _make_trainable(model, weight, default):
            report.skipped[weight.name] = reason
            continue
        del report.skipped[weight.name]
        report.converted[weight.name] = tuple(weight.tensor.shape)
        held = _packing_of(weight)
        report.from_packed[weight.name] = held.format + (f" x {held.activations}" if held.activations else "")
    for module in model.modules():
        # transformers' Trainer refuses a quantized model without adapters, unless its quantizer allows it.
        if type(quantizer := vars(module).get("hf_quantizer")).__module__.startswith("mxtensor."):
            quantizer.is_qat_trainable = True  # type: ignore[union-attr]


def _packing_of(weight: Weight) -> Any:
    """The format and activations of a weight that is packed, or was until an earlier call."""
    if isinstance(weight.tensor, BlockScaledTensor):
        return weight.tensor._spec
    return held_at(weight.uses[0].module, weight.uses[0].attribute)


def _make_trainable(model: nn.Module, weight: Weight, default_activations: str | None) -> str | None:
    """Returns the reason if it stays packed."""
    packed = weight.tensor
    if not isinstance(packed, BlockScaledTensor):
        return None
    if any("base_layer" in use.name.split(".") for use in weight.uses):
        return f"already packed as {packed.format}, and an adapter trains over it"
    if packed.is_meta:
        return "it is packed on the meta device, so it has no scales to start from"
    master = master_of(packed)
    if master is None:
        return f"it holds NaN, or codes that rounding to {packed.format} never gives, so it stays packed"
    default = default_activations if weight.role in (Role.LINEAR, Role.EXPERTS) else None
    hold(model, weight, master, packed._spec.activations or default)
    return None


def drop_scales(model: nn.Module, weights: Iterable[Weight] | None = None) -> list[str]:
    """Ends the training of these weights, or all, under their packed scales. Returns the names of those that did."""
    chosen: Sequence[Weight] = find_weights(model) if weights is None else list(weights)
    uses = [use for weight in chosen for use in weight.uses]
    names = [use.name for use in uses if held_at(use.module, use.attribute)]
    places = {(use.module, use.attribute) for use in uses}
    release(model, lambda held: held[:2] in places)
    return names
