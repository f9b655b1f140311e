"""The two gradient products by themselves, for a backward pass that a model's own `autograd.Function` spells out.

They quantize as `Layer` does, and are called as a `Target` is.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mxtensor.training._operands import cast, multiply, multiply_columns
from mxtensor.training._products import autocast
from mxtensor.training._recipe import Recipe


class InputGradient(NamedTuple):
    """The gradient comes first. The weight is the transpose of the forward pass's."""

    recipe: Recipe

    def linear(self, grad: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        out = self._product(autocast(grad).reshape(-1, grad.shape[-1]), weight.t(), None, bias)
        return out.view(*grad.shape[:-1], weight.shape[0])

    def grouped_mm(self, grad: Tensor, stack: Tensor, offs: Tensor | None = None) -> Tensor:
        if offs is not None:
            return self._product(grad, stack, offs)
        return self._product(grad.flatten(0, 1), stack, _even_ends(grad)).unflatten(0, grad.shape[:2])

    def _product(self, grad: Tensor, weight: Tensor, offsets: Tensor | None, bias: Tensor | None = None) -> Tensor:
        rows = cast(grad, self.recipe, True, False, is_gradient=True)[0]
        columns = cast(weight, self.recipe, False, True, is_weight=True)[1]
        return multiply(rows, columns, offsets, grad.dtype, bias)


class WeightGradient(NamedTuple):
    """The gradient comes first, with its tokens along the last axis."""

    recipe: Recipe

    def linear(self, grad: Tensor, x: Tensor, bias: Tensor | None = None) -> Tensor:
        out = self._product(autocast(grad).flatten(0, -2).t(), autocast(x).t(), None).unflatten(0, grad.shape[:-1])
        return out if bias is None else out + bias.to(out.dtype)

    def grouped_mm(self, grad: Tensor, x: Tensor, offs: Tensor | None = None) -> Tensor:
        if offs is not None:
            return self._product(grad.t(), x, offs)
        return self._product(grad.transpose(1, 2).flatten(0, 1), x.flatten(0, 1), _even_ends(x))

    def _product(self, grad: Tensor, x: Tensor, offsets: Tensor | None) -> Tensor:
        hadamard = bool(self.recipe.hadamard)
        left = cast(grad, self.recipe, False, True, offsets, is_gradient=True, hadamard=hadamard)[1]
        right = cast(x, self.recipe, False, True, offsets, hadamard=hadamard)[1]
        return multiply_columns(left, right, offsets, grad.dtype)


def _even_ends(stack: Tensor) -> Tensor:
    return torch.arange(1, stack.shape[0] + 1, dtype=torch.int32, device=stack.device) * stack.shape[1]
