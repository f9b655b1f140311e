"""Sees what each weight is multiplied by, however its layer spells the product."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from mxtensor._model.weights import Weight
from mxtensor._tensor import BlockScaledTensor

aten = torch.ops.aten

PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default}


class Sighting(NamedTuple):
    """One product with a weight."""

    name: str
    inputs: dict[int, Tensor]  # Rows of inputs by expert. A matrix counts as expert 0.
    whole: bool  # False where the product took only some experts or rows, so that others may follow.


class _Place(NamedTuple):
    """Memory that holds a weight, or a gathered copy of some of its experts."""

    weight: Weight
    tensor: Tensor
    experts: Tensor | None = None

    def offset_of(self, operand: Tensor) -> int | None:
        tensor = self.tensor
        offset = (operand.data_ptr() - tensor.data_ptr()) // tensor.element_size()
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return offset if operand.device == tensor.device and 0 <= offset <= last else None


class Observer(TorchDispatchMode):
    """Calls `notify` before each product that contracts one of `weights` along its input axis."""

    def __init__(self, weights: Iterable[Weight], notify: Callable[[Sighting], None]) -> None:
        super().__init__()
        self.places = [_Place(weight, weight.tensor) for weight in weights if weight.tensor.numel()]
        self.gathered: list[_Place] = []
        self.notify = notify

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in PRODUCTS:
            left, right = args[-2:]
            self._see(left, right)
            self._see(right.mT, left.mT)
            if _is_slow_in_16_bits(args):
                return func(*(operand.float() for operand in args), **kwargs).to(left.dtype)
        elif "grouped_mm" in func.__name__:  # transformers has an operator of its own for older devices.
            self._see(args[0], args[1], args[2] if len(args) > 2 else kwargs.get("offs"))
        result = func(*args, **kwargs)
        if func is aten.index.Tensor and len(args[1]) == 1 and args[0].dim() == result.dim() == 3:
            self._follow_gather(args[0], args[1][0], result)
        return result

    def _follow_gather(self, source: Tensor, index: Tensor, result: Tensor) -> None:
        for place in self.places:
            if place.tensor is source:
                self.gathered = [_Place(place.weight, result, torch.arange(len(source), device=index.device)[index])]

    def _see(self, inputs: Tensor, operand: Tensor, ends: Tensor | None = None) -> None:
        """Reports `inputs @ operand`, if `operand` is a view of a weight."""
        if isinstance(operand, BlockScaledTensor) or operand.numel() == 0:
            return
        for place in (*self.places, *self.gathered):
            tensor, axis, offset = place.tensor, place.weight.axis, place.offset_of(operand)
            if offset is None or (operand.shape[-2], operand.stride(-2)) != (tensor.shape[axis], tensor.stride(axis)):
                continue
            inputs = inputs.dequantize() if isinstance(inputs, BlockScaledTensor) else inputs
            whole = operand.numel() >= tensor.numel() and place.experts is None
            self.notify(Sighting(place.weight.name, _rows_by_expert(place, offset, inputs, operand, ends), whole))
            return


def quick_products() -> Observer:
    """Watches no weight, but like any observer runs a CPU's 16-bit products in float32."""
    return Observer((), lambda sighting: None)


def _rows_by_expert(
    place: _Place, offset: int, inputs: Tensor, operand: Tensor, ends: Tensor | None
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


def _is_slow_in_16_bits(operands: Sequence[Tensor]) -> bool:
    """Most CPUs multiply 16-bit matrices many times more slowly than their float32 copies."""
    return all(t.is_cpu and t.element_size() == 2 and t.is_floating_point() for t in operands) and not any(
        isinstance(t, BlockScaledTensor) for t in operands
    )
