"""Lets diffusers fuse LoRA adapters into packed layers, and take them out again. Importing this module does that.

A format's steps are often larger than an adapter's update, so a fused layer is dense. The adapter's layer keeps the
packed weight until the adapter is unfused, which restores it exactly, or unloaded.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from mxtensor._checkpoint.bridge import around
from mxtensor._extras import require
from mxtensor._tensor import BlockScaledTensor

_models = require("diffusers.loaders.peft", "diffusers")
_pipelines = require("diffusers.loaders.lora_base", "diffusers")

KEPT = "mxtensor_unfused"  # A buffer, so that it moves with the model.


def _adapted_layers(model: Any) -> list[Any]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return [module for module in modules if hasattr(module, "merged_adapters") and hasattr(module, "get_base_layer")]


def _restore_unfused(model: Any) -> None:
    for layer in _adapted_layers(model):
        if hasattr(layer, KEPT) and not layer.merged:
            layer.get_base_layer().weight = nn.Parameter(getattr(layer, KEPT), requires_grad=False)
            delattr(layer, KEPT)


@contextmanager
def _dense_where_fused(model: nn.Module, adapters: list[str] | None) -> Iterator[None]:
    grown = 0
    try:
        for layer in _adapted_layers(model):
            base = layer.get_base_layer()
            weight = getattr(base, "weight", None)
            is_fused = set(adapters or layer.active_adapters) & set(layer._all_available_adapter_names())
            if is_fused and isinstance(weight, BlockScaledTensor) and not weight.is_meta:
                layer.register_buffer(KEPT, weight.detach(), persistent=False)
                base.weight = nn.Parameter(weight.dequantize(), requires_grad=False)
                grown += 1
        yield
    finally:
        _restore_unfused(model)
    if grown:
        warnings.warn(
            f"fusing made {grown} packed layers dense, since rounding them again would lose much of the adapter; to "
            "keep them packed, leave it unfused, or call mxtensor.integrations.peft.merge_lora(model, repack=True)",
            stacklevel=5,
        )


@around(_models.PeftAdapterMixin, "fuse_lora")
@around(_pipelines, "fuse_text_encoder_lora")
def _fuse(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    with _dense_where_fused(next(iter(given.values())), given.get("adapter_names")):
        return original(*args, **kwargs)


@around(_models.PeftAdapterMixin, "unfuse_lora")
@around(_pipelines.LoraBaseMixin, "unfuse_lora")
def _unfuse(original: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> None:
    original(owner, *args, **kwargs)
    for model in [owner, *(getattr(owner, name, None) for name in getattr(owner, "_lora_loadable_modules", ()))]:
        _restore_unfused(model)
