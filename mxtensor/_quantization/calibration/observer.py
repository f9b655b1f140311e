"""Sees what each weight is multiplied by, however its layer spells the product."""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxtensor._compat import TorchDispatchMode
from mxtensor._model.products import Located, product_of_operator
from mxtensor._model.weights import Weight
from mxtensor._tensor import BlockScaledTensor


class Sighting(NamedTuple):
    """One product with a weight."""

    name: str
    inputs: dict[int, Tensor]  # Rows of inputs by expert. A matrix counts as expert 0.
    whole: bool  # False where the product took only some experts or rows, so that others may follow.


class Observer(TorchDispatchMode):
    """Calls `notify` before each product that contracts one of `weights` along its input axis."""

    def __init__(self, weights: Iterable[Weight], notify: Callable[[Sighting], None]) -> None:
        super().__init__()
        self.notify = notify
        self.watch(weights)

    def watch(self, weights: Iterable[Weight]) -> None:
        """Takes these in place of the earlier ones, where they are now."""
        self.places = [Located(weight.name, weight.tensor, weight.axis) for weight in weights if weight.tensor.numel()]
        self.gathered: list[Located] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (product := product_of_operator(func, args, kwargs)) is not None:
            for operand, is_left in product.sides():
                if not isinstance(operand, BlockScaledTensor) and operand.numel():
                    self._see(*product.oriented(is_left), product.offsets)
            if not product.is_grouped and all(map(_is_slow_in_16_bits, args)):
                return func(*(operand.float() for operand in args), **kwargs).to(product.left.dtype)
        result = func(*args, **kwargs)
        if func is torch.ops.aten.index.Tensor and len(args[1]) == 1 and args[0].dim() == result.dim() == 3:
            self._follow_gather(args[0], args[1][0], result)
        return result

    def _follow_gather(self, source: Tensor, index: Tensor, result: Tensor) -> None:
        for place in self.places:
            if place.tensor is source:
                experts = torch.arange(len(source), device=index.device)[index]
                self.gathered = [place._replace(tensor=result, experts=experts)]

    def _see(self, inputs: Tensor, operand: Tensor, ends: Tensor | None) -> None:
        for place in (*self.places, *self.gathered):
            if (offset := place.offset_of(operand)) is not None:
                inputs = inputs.dequantize() if isinstance(inputs, BlockScaledTensor) else inputs
                whole = operand.numel() >= place.tensor.numel() and place.experts is None
                self.notify(Sighting(place.name, _rows_by_expert(place, offset, inputs, operand, ends), whole))
                return


def quick_products() -> Observer:
    """Watches no weight, but like any observer runs a CPU's 16-bit products in float32."""
    return Observer((), lambda sighting: None)


def _rows_by_expert(
    place: Located, offset: int, inputs: Tensor, operand: Tensor, ends: Tensor | None
) -> dict[int, Tensor]:
    if place.tensor.dim() != 3:
        return {0: inputs.flatten(0, -2)}
    if place.experts is not None:
        return {expert: inputs[place.experts == expert].flatten(0, -2) for expert in place.experts.unique().tolist()}
    first = offset // place.tensor.stride(0)
    if operand.dim() == 2 or operand.stride(0) == 0:
        return {first: inputs.flatten(0, -2)}
    groups = inputs if ends is None else [inputs[begin:end] for begin, end in pairwise([0, *ends.tolist()])]
    return {first + index: rows for index, rows in enumerate(groups) if len(rows)}


def _is_slow_in_16_bits(operand: Any) -> bool:
    """Most CPUs multiply 16-bit matrices many times more slowly than their float32 copies."""
    is_dense = isinstance(operand, Tensor) and not isinstance(operand, BlockScaledTensor)
    return is_dense and operand.is_cpu and operand.element_size() == 2 and operand.is_floating_point()
