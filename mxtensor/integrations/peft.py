"""Merges PEFT's LoRA adapters into packed weights. Training over a packed base needs nothing from here."""

import warnings
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from mxtensor._model.weights import Weight, find_weights
from mxtensor._quantization.packing import Packer
from mxtensor._quantization.scales import covering_scale, has_matrix_scales, matrix_maxima
from mxtensor._tensor import BlockScaledTensor, quantize
from mxtensor.training import pack
from mxtensor.training._adapters import adds_to_weight
from mxtensor.training._served import aware_attributes

__all__ = ["merge_lora"]


def merge_lora(model: Any, *, repack: bool = False) -> tuple[nn.Module, dict[str, float]]:
    """Merges the active adapters, and returns the base model and what each packed layer lost.

    The loss is the norm of the rounding error over the norm of the update, so 1 or more means that nothing useful
    is left. A model in quantization-aware training is packed first, since its adapters met the rounded weights.

    Args:
        model: From `peft.get_peft_model`, or a diffusers model with adapters. It is changed in place.
        repack: Return merged weights to their format, whose steps are often larger than the update. By default
            they are left dense, which keeps the adapters' effect.
    """
    is_wrapped = hasattr(model, "merge_and_unload")
    if not is_wrapped and not hasattr(model, "unload_lora"):
        raise TypeError(
            f"merge_lora takes a model from peft.get_peft_model, or a diffusers model, not {type(model).__name__}"
        )
    _end_aware_training(model)
    weights = find_weights(model)
    lost = {}
    for name, layer in model.named_modules():
        if not isinstance(layer, LoraLayer) or layer.merged:
            continue
        base = set(layer.get_base_layer().modules())
        target = getattr(layer, "parameter_name", None)
        packed = [
            weight
            for weight in weights
            if isinstance(weight.tensor, BlockScaledTensor)
            and any(use.module in base and target in (None, use.attribute) for use in weight.uses)
        ]
        if packed:
            lost[name.removeprefix("base_model.model.")] = _merge_layer(layer, packed, repack)
        else:
            layer.merge()
    if repack and lost:
        worst = max(lost, key=lost.__getitem__)
        warnings.warn(
            f"repacking left a rounding error of {sum(lost.values()) / len(lost):.0%} of the adapter's update on "
            f"average, and {lost[worst]:.0%} in {worst}; merge with repack=False to keep all of it",
            stacklevel=2,
        )
    base_model = model.unload() if is_wrapped else model
    if not is_wrapped:
        model.unload_lora()
    if repack:  # A merged weight may have outgrown the global scale of the layers that servers fuse with it.
        packer = Packer.in_module(base_model)
        packer.rescale_in(base_model, [name for name, group in packer.groups.items() if len(group) > 1])
    return base_model, lost


def _end_aware_training(model: nn.Module) -> None:
    layers = [layer for layer in model.modules() if isinstance(layer, LoraLayer) and not layer.merged]
    adapted = [(layer, aware) for layer in layers if (aware := aware_attributes(layer.get_base_layer()))]
    for layer, aware in adapted:
        if adds_to_weight(layer) and layer.parameter_name in aware:  # It trained inside the rounding.
            layer.merge()
    if not adapted:
        return
    pack(model)
    beside = [weight for layer, _ in adapted if not layer.merged for weight in layer.get_base_layer().parameters()]
    if any(isinstance(weight, BlockScaledTensor) and weight.activations for weight in beside):
        warnings.warn(
            "the adapters trained on unrounded inputs, beside weights that met rounded ones, which no merged layer "
            "repeats; to serve exactly what was trained, call mxtensor.training.pack and keep the adapters apart",
            stacklevel=3,
        )


def _repacked(original: BlockScaledTensor, merged: Tensor) -> Tensor:
    rule = original._spec.scale_rule
    shares = has_matrix_scales(original.format, original.shape, original.axis)
    scale = covering_scale([matrix_maxima([merged])], [original], original.format, rule) if shares else None
    packed = quantize(merged.to(original.dtype), original.format, original.axis, rule, scale)
    return torch.empty_like(original).copy_(packed)


@torch.no_grad()
def _merge_layer(layer: Any, weights: list[Weight], repack: bool) -> float:
    originals: list[Any] = [weight.tensor for weight in weights]
    # In float32, the only rounding is the last one, which is measured.
    for weight, original in zip(weights, originals, strict=True):
        weight.replace(original.dequantize(torch.float32))
    try:
        layer.merge()
    except BaseException:
        for weight, original in zip(weights, originals, strict=True):
            weight.replace(original)
        raise
    losses = []
    for weight, original in zip(weights, originals, strict=True):
        merged = weight.tensor.data
        stored: Tensor = _repacked(original, merged) if repack else merged.to(original.dtype)
        update = (merged - original.float()).norm()
        if update == 0:
            stored = original
        losses.append(float((stored.float() - merged).norm() / update) if update else 0.0)
        weight.replace(stored)
    return max(losses)
