"""`pack`, which ends quantization-aware training."""

from __future__ import annotations

import warnings
from typing import Any

from torch import nn

from mxtensor import _compat
from mxtensor._model.connection import connect
from mxtensor._model.kv_cache import without_cache_scales
from mxtensor._model.weights import Use, Weight, find_weights
from mxtensor._quantization.report import ConvertedWeight, Report, model_bytes
from mxtensor._runtime.fuse import fuse
from mxtensor._tensor import BlockScaledTensor
from mxtensor.training._adapters import check_packable
from mxtensor.training._convert import undo
from mxtensor.training._served import as_trained, aware_at, target_at
from mxtensor.training._sharded import is_sharded


def pack(model: nn.Module) -> Report:
    """Ends quantization-aware training: replaces each trained weight with the packed one that its products saw.

    It reports as `mxtensor.convert` does. If it raises, the model is as it was.

    Args:
        model: One that `convert` gave a `quantization_aware` recipe. It is changed in place.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"pack takes an nn.Module, not {type(model).__name__}; for one tensor use mxtensor.quantize")
    model = _compat.uncompiled(model)
    check_packable(model)
    weights = find_weights(model)
    trained = [part for weight in weights for part in _trained_parts(weight)]
    if not trained:
        raise ValueError(
            "no weight of this model is in quantization-aware training; start it with mxtensor.training.convert(model, "
            "Recipe(format, quantization_aware=True)), or pack the model with mxtensor.convert"
        )
    packed = [_packed(weight) for weight in trained]  # All before any is replaced, since some share a scale.
    report = Report(model_bytes(model))
    names = {use.name for weight in trained for use in weight.uses}
    for weight in weights:
        if left := [use for use in weight.uses if use.name not in names]:
            report.skipped[left[0].name] = _why_left(left[0])
    if others := [name for name in undo(model) if name not in names and name in report.skipped]:
        warnings.warn(f"{len(others)} weights stay dense: {others[0]}, since {report.skipped[others[0]]}", stacklevel=2)
    connect(model)
    for weight, tensor in zip(trained, packed, strict=True):
        report.converted[weight.name] = ConvertedWeight.of(tensor, weight.tensor.nbytes, tensor.nbytes, "trained")
        weight.replace(tensor)
    _record_broken_ties(model, weights)
    report.notes |= without_cache_scales(model)
    report.bytes_after = model_bytes(model)
    report.fused = fuse(model)
    return report


def _trained_parts(weight: Weight) -> list[Weight]:
    """A tied weight falls apart where its uses were not rounded alike: a head is, but not its embedding."""
    parts: dict[object, list[Use]] = {}
    for use in weight.uses:
        if (rounding := aware_at(use.module, use.attribute)) is not None:
            parts.setdefault((getattr(rounding, "recipe", None), use.axis), []).append(use)
    return [Weight(tuple(uses)) for uses in parts.values()]


def _packed(weight: Weight) -> BlockScaledTensor:
    master = weight.tensor
    if is_sharded(master) or master.is_meta:
        raise ValueError(
            f"{weight.name} is {'sharded' if is_sharded(master) else 'not in memory'}; convert a whole copy of the "
            "model in the same way, load the full state dict into it, and pack that"
        )
    if not master.isfinite().all():
        raise ValueError(f"{weight.name} holds NaN or infinity, so training has diverged; load an earlier checkpoint")
    use = weight.uses[0]
    return as_trained(master, use.axis, aware_at(use.module, use.attribute))  # type: ignore[arg-type]


def _why_left(use: Use) -> str:
    tensor = getattr(use.module, use.attribute)
    if isinstance(tensor, BlockScaledTensor):
        return f"already packed as {tensor.format}"
    if (target := target_at(use.module, use.attribute)) is not None:
        return f"it trained with {target.recipe}, which is not quantization-aware; pack it with mxtensor.convert"
    return "it trained unquantized"


def _record_broken_ties(model: nn.Module, weights: list[Weight]) -> None:
    """transformers would otherwise tie them again as it saves or loads."""
    broken = [weight for weight in weights if len({id(getattr(use.module, use.attribute)) for use in weight.uses}) > 1]
    modules = {use.module for weight in broken for use in weight.uses}
    hosts: list[Any] = list(model.modules()) if broken else []
    for host in hosts:
        if hasattr(host, "all_tied_weights_keys") and host.get_output_embeddings() in modules:
            for config in (host.config, host.config.get_text_config()):
                config.tie_word_embeddings = False
            host.all_tied_weights_keys = host.get_expanded_tied_weights_keys(all_submodels=True)
