"""A module's weights and inputs, as the fused operators take them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mxtensor._compat import parameters_of
from mxtensor._ops import layers
from mxtensor._ops.library import PLAIN_TYPES
from mxtensor._ops.product import kind_code
from mxtensor._runtime.base import Unfused
from mxtensor._tensor import FP8Tensor, MXTensor, NVFP4Tensor


class Parts:
    """A packed weight as a compiler sees it: plain tensors, which linear layers know how to multiply by."""

    def __init__(self, spec: Any, parts: Iterable[Tensor | None]) -> None:
        self._spec = spec
        self._data, self._scale, self._global_scale, self._input_scale = parts

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and not kwargs:
            x, weight, *bias = args
            return layers.linear(x, weight_arguments(weight, next(iter(bias), None), 1))
        if function is torch.addmm and not kwargs:  # GPT-2's layers.
            bias, x, weight = args
            return layers.linear(x, weight_arguments(weight, bias, 0))
        return NotImplemented


# A subclass may give products a meaning of its own.
PACKED_TYPES = (MXTensor, NVFP4Tensor, FP8Tensor, Parts)


@cache
def _kind(format: str, layout: str, activations: str | None) -> int:
    return kind_code(format, layout, activations, False)


def weight_arguments(weight: Any, bias: Tensor | None, axis: int) -> tuple[Any, ...]:
    """The operators' arguments for a weight whose inputs run along `axis`."""
    if type(weight) not in PACKED_TYPES:
        raise Unfused
    spec = weight._spec
    if spec.axis != axis:
        raise Unfused
    kind = _kind(spec.format, spec.layout, spec.activations)
    bias = None if bias is None else plain(bias)
    return weight._data, weight._scale, weight._global_scale, weight._input_scale, bias, kind


def linear_arguments(layer: Any) -> tuple[Any, ...]:
    parameters = parameters_of(layer)
    return weight_arguments(parameters.get("weight"), parameters.get("bias"), 1)


def plain(tensor: Any) -> Tensor:
    """`tensor`, unless it is of a class with behaviour of its own."""
    if type(tensor) in PLAIN_TYPES and not tensor.is_nested:
        return tensor
    if isinstance(tensor, Tensor) and torch.compiler.is_exporting():  # Only `compile` traces a fusion.
        return tensor
    raise Unfused


def input_of(layer: Any, x: Any) -> Tensor:
    if plain(x).dim() == 0 or x.shape[-1] != layer.in_features:
        raise Unfused
    return x
