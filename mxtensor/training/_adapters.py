"""Says when an adapter, such as PEFT's LoRA, would not be served as it trains. It imports no library of adapters."""

import warnings
from functools import cache

from torch import nn

from mxtensor.training._served import aware_attributes

BASE = "base_layer"  # Where an adapter keeps the layer that it wraps.
BESIDE = (
    "a LoRA or other adapter over a quantization-aware layer trains beside the rounded weight, so merging it and "
    "rounding again would erase much of it; call mxtensor.training.pack and serve the adapter unmerged, or merge it "
    "with mxtensor.integrations.peft.merge_lora, which leaves those layers dense"
)


def warn_of_adapters(model: nn.Module) -> None:
    """Warns of those that the model has, and of any that is added later."""
    _watch_new_adapters()
    if any(_trains_beside(module, getattr(module, BASE, None)) for module in model.modules()):
        warnings.warn(BESIDE, stacklevel=3)


@cache
def _watch_new_adapters() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_new_child)


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == BASE and _trains_beside(parent, child):
        warnings.warn(BESIDE, stacklevel=1)  # One place, so that it shows once for all layers.


def _trains_beside(adapter: nn.Module, base: object) -> bool:
    return isinstance(base, nn.Module) and not adds_to_weight(adapter) and bool(aware_attributes(base))


def adds_to_weight(adapter: nn.Module) -> bool:
    """PEFT's adapters for a bare parameter, such as experts, add to it before it is rounded."""
    return hasattr(adapter, "parameter_name")


def check_packable(model: nn.Module) -> None:
    """Adapters that read the weight itself would change with it."""
    for name, adapter in model.named_modules():
        if not isinstance(getattr(adapter, BASE, None), nn.Module) or getattr(adapter, "merged", False):
            continue
        aware = [attribute for base in adapter.modules() for attribute in aware_attributes(base)]
        if adds_to_weight(adapter) and adapter.parameter_name in aware:
            raise ValueError(
                f"the adapter {name} was trained inside its weight's rounding, which packing the weight alone would "
                "lose; call merge_and_unload first, and then pack"
            )
        if aware and getattr(adapter, "lora_variant", None):
            warnings.warn(
                "a LoRA variant that reads its layer's weight, as DoRA does, now reads the rounded one, so its "
                "results change; to serve what was trained, pack before adding such an adapter",
                stacklevel=3,
            )
