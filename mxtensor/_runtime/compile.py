"""`mxtensor.compile`."""

from __future__ import annotations

from typing import Any, TypeVar

from torch import nn

from mxtensor import _compat
from mxtensor._extras import require
from mxtensor._runtime.base import ATTACHMENT, Attachment, attach
from mxtensor._runtime.fuse import fuse
from mxtensor._runtime.step import Step

_Model = TypeVar("_Model", bound=nn.Module)


def compile(model: _Model) -> _Model:
    """Has a transformers model decode in compiled steps, and returns the same model.

    On the CPU, each kind of decoder layer is compiled at the first token, for every length and batch size, and kept
    on disk for later runs. On a GPU, `generate` takes a static cache and CUDA graphs.

    Args:
        model: A model with `generate`, packed and on the device where it will run.
    """
    if not isinstance(model, nn.Module) or not getattr(model, "can_generate", bool)():
        raise TypeError(
            f"compile takes a transformers model that can generate, not a {type(model).__name__}; "
            "for any other module use torch.compile"
        )
    fuse(model)
    if model.device.type == "cpu":  # type: ignore[union-attr]
        _compile_layers(model)
    else:
        use_cuda_graphs(model)
    return model


def _compile_layers(model: Any) -> None:
    layer_class = require("transformers.modeling_layers", "transformers").GradientCheckpointingLayer
    layers = [module for module in model.modules() if isinstance(module, layer_class) and Step.recognize(module)]
    if not layers:
        raise ValueError(
            f"{type(model).__name__} has no decoder layers with a cache of keys and values; "
            "generate with it as it is, or use torch.compile"
        )
    for layer in layers:
        if isinstance(vars(layer).get(_compat.CALL_SLOT), Attachment | None) and ATTACHMENT not in vars(layer):
            vars(layer)[ATTACHMENT] = attach(layer, Step.description)


def use_cuda_graphs(model: Any) -> None:
    """transformers compiles the step and replays it itself, given a static cache."""
    transformers = require("transformers", "transformers")
    model.generation_config.cache_implementation = "static"
    model.generation_config.compile_config = transformers.CompileConfig(dynamic=True, mode="reduce-overhead")
