"""Tells which weights train for serving, and gives each as its products see it."""

from typing import Any

import torch
from torch import Tensor, nn

from mxtensor._ops import casts
from mxtensor._ops.training import global_scale_for
from mxtensor._tensor import BlockScaledTensor, quantize, with_activations
from mxtensor.training._held import Held, held_at
from mxtensor.training._intercept import TARGETS
from mxtensor.training._operands import matrix_maxima
from mxtensor.training._recipe import format_of
from mxtensor.training._target import Target


def target_at(module: nn.Module, attribute: str) -> Target | None:
    """None too for a weight that something else has packed since."""
    for target in vars(module).get(TARGETS, ()):
        if target.attribute == attribute and not isinstance(getattr(module, attribute), BlockScaledTensor):
            return target
    return None


def aware_at(module: nn.Module, attribute: str) -> Held | Target | None:
    """How a weight is rounded, if its training is quantization-aware."""
    target = target_at(module, attribute)
    return target if target is not None and target.recipe.quantization_aware else held_at(module, attribute)


def aware_attributes(module: nn.Module) -> list[str]:
    return [name for name, _ in module.named_parameters(recurse=False) if aware_at(module, name) is not None]


@torch.no_grad()
def as_trained(master: Tensor, axis: int, rounding: Held | Target) -> BlockScaledTensor:
    if isinstance(rounding, Held):
        return rounding.packed()
    recipe = rounding.recipe
    format = format_of(recipe)
    scale: Any = None
    if format.outer_scale == "matrix" and master.numel():
        sharing = [master, *rounding._peers_like(master)]
        maxima = [matrix_maxima(casts.row_maxima(each.detach())).to(master.device) for each in sharing]
        scale = global_scale_for(torch.stack(maxima).amax(0), recipe.scale_rule, format.name)
    return with_activations(quantize(master, format, axis, recipe.scale_rule, scale), recipe.activations)
