"""Moves a factor for each channel from a product's input into its weight, and leaves the result as it was.

The input is divided where it is made: in a norm's gain, or in the rows of an earlier projection.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mxtensor import _compat
from mxtensor._model.weights import Weight

Slot = tuple[nn.Module, str]  # A parameter's place.
Changes = dict[Slot, Tensor]


class Norm(NamedTuple):
    module: nn.Module
    offset: int  # It multiplies by `offset + weight`.

    def reachable(self, factors: Tensor) -> Tensor:
        """The nearest factors that its gain can take without rounding, so that the readers undo them exactly."""
        weight = self.module.get_parameter("weight")
        exact = (weight.float() + self.offset) / (self._divided_weight(factors).float() + self.offset)
        return torch.where(exact.isfinite() & (exact > 0), exact, 1.0)

    def _divided_weight(self, factors: Tensor) -> Tensor:
        weight = self.module.get_parameter("weight")
        return ((weight.float() + self.offset) / factors - self.offset).to(weight.dtype)

    def divided(self, factors: Tensor) -> Changes:
        changes = {(self.module, "weight"): self._divided_weight(factors)}
        if (bias := bias_of(self.module, "weight")) is not None:
            changes[bias] = _times(getattr(*bias), 1 / factors)
        return changes


class Rows(NamedTuple):
    """Some outputs of a projection, one for each channel. A stack has factors of its own for each expert."""

    weight: Weight
    rows: Tensor

    def reachable(self, factors: Tensor) -> Tensor:
        return factors

    def divided(self, factors: Tensor) -> Changes:
        tensor = self.weight.tensor
        axis = output_axis(self.weight)
        inverse = factors.new_ones(*factors.shape[:-1], tensor.shape[axis])
        inverse[..., self.rows] = 1 / factors
        slot = slot_of(self.weight)
        changes = {slot: _times(tensor, _along(inverse, tensor, axis))}
        if (bias := bias_of(*slot)) is not None and getattr(*bias).shape == inverse.shape:
            changes[bias] = _times(getattr(*bias), inverse)
        return changes


class Fold(NamedTuple):
    source: Norm | Rows
    readers: dict[Weight, Tensor]  # The channel of each of a reader's inputs. Heads may share channels.
    shape: tuple[int, ...]  # Of its factors: channels, or experts and channels.

    def readers_multiplied(self, factors: Tensor) -> Changes:
        return {
            slot_of(weight): _times(weight.tensor, _along(factors[..., channels], weight.tensor, weight.axis))
            for weight, channels in self.readers.items()
        }

    def changes(self, factors: Tensor) -> Changes:
        factors = self.source.reachable(factors)
        return self.source.divided(factors) | self.readers_multiplied(factors)


def slot_of(weight: Weight) -> Slot:
    return weight.uses[0].module, weight.uses[0].attribute


def output_axis(weight: Weight) -> int:
    last = weight.tensor.dim() - 1
    return last - 1 if weight.axis == last else last


def bias_of(module: nn.Module, attribute: str) -> Slot | None:
    name = "bias" if attribute == "weight" else f"{attribute}_bias"
    return None if _compat.parameters_of(module).get(name) is None else (module, name)


def _along(factors: Tensor, tensor: Tensor, axis: int) -> Tensor:
    """Shaped to multiply one of a matrix's or a stack's last two axes."""
    return factors.unsqueeze(-2 if axis == tensor.dim() - 1 else -1)


def _times(tensor: Tensor, factors: Tensor) -> Tensor:
    """Rounded once, and with the strides that `tensor` has."""
    return torch.mul(tensor.detach(), factors, out=torch.empty_like(tensor))


@contextmanager
def changed(changes: Changes) -> Iterator[Changes]:
    """Puts other tensors in the parameters' places for a while."""
    with ExitStack() as stack:
        for (module, attribute), tensor in changes.items():
            parameters: dict[str, Any] = _compat.parameters_of(module)
            stack.callback(parameters.__setitem__, attribute, parameters[attribute])
            parameters[attribute] = nn.Parameter(tensor, requires_grad=False)
        yield changes
