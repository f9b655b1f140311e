"""Has FSDP2 gather a converted weight packed, and unpack it on arrival.

The module still gets an ordinary tensor, holding rounded values. That is done only where the products' own casts give
those values back, and where it moves fewer bytes.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mxtensor import _compat
from mxtensor._formats import Format
from mxtensor._layouts import Packed, block_count, row_bytes
from mxtensor._ops import casts
from mxtensor._runtime.experts import has_interface
from mxtensor.training._operands import cast, matrix_maxima
from mxtensor.training._recipe import Recipe, format_of
from mxtensor.training._served import target_at
from mxtensor.training._watching import is_watched, show_gathered

UNCLIPPED_RULES = ("rceil", "ceil")


def offer() -> None:
    """Takes effect for each parameter that has not been gathered yet. A program with one rank imports nothing."""
    if dist.is_available() and (dist.is_initialized() or "torch.distributed.fsdp" in sys.modules):
        _compat.extend_fsdp(_extension)


def _extension(parameter: _compat.FsdpParameter) -> Gather | None:
    """FSDP2's extensions take neither offloaded shards, nor a smaller mesh after the forward pass."""
    if parameter.is_shared or parameter.is_offloaded or not parameter.is_plainly_sharded:
        return None
    return Gather(parameter) if _packing(parameter) else None


def _packing(parameter: _compat.FsdpParameter) -> Recipe | None:
    """The weight's recipe, if its products see the same values in a rounded copy."""
    target = target_at(parameter.module, parameter.name)
    if target is None or len(parameter.shard_shape) not in (2, 3, 4) or 0 in parameter.shard_shape:
        return None
    recipe = target.recipe
    if recipe.quantization_aware or not recipe.gather_packed or {"output", "input_gradient"} & {*recipe.high_precision}:
        return None
    if recipe.square_blocks:
        return recipe if _keeps_squares(parameter, recipe) else None
    # Under powers of two, an 8-bit float rounds alike along either axis, unless it is clipped or subnormal.
    return recipe if format_of(recipe).element.bits == 8 and recipe.scale_rule in UNCLIPPED_RULES else None


def _keeps_squares(parameter: _compat.FsdpParameter, recipe: Recipe) -> bool:
    """Whether the products will cut the same squares, and find the same scales for them."""
    format = format_of(recipe)
    dimensions = 2 if isinstance(parameter.module, nn.Linear) else 3 if has_interface(parameter.module) else None
    if len(parameter.shard_shape) != dimensions:
        return False  # It might multiply by a part of the weight, or by several of its matrices as one.
    if format.has_outer_scale and (parameter.is_distributed or recipe.scale_rule != format.default_rule):
        return False
    return len(parameter.shard_shape) == 3 or parameter.shard_shape[0] % format.block == 0


def _saves_bytes(recipe: Recipe, shard: Tensor) -> bool:
    format = format_of(recipe)
    length = shard.shape[-1]
    scale_bytes = block_count(format, length) + 4 * format.has_outer_scale
    return row_bytes(format, length) + scale_bytes < length * shard.itemsize


class Gather:
    """The two sides of one parameter's all-gather. The recipe is read each time, since `undo` may have come between."""

    def __init__(self, parameter: _compat.FsdpParameter) -> None:
        self.parameter = parameter
        self.whole: Tensor | None = None  # FSDP2 frees and restores its storage.

    def before(self, shard: Tensor, dtype: torch.dtype) -> tuple[tuple[Tensor, ...], Format | None]:
        """What to send, and its format if it is packed."""
        shard = shard.to(dtype)
        recipe = _packing(self.parameter)
        if recipe is None or not _saves_bytes(recipe, shard):
            return (shard,), None
        shard = shard.flatten(1, 2) if shard.dim() == 4 else shard  # Each expert's gate and up.
        packed = cast(shard, recipe, True, False, is_weight=True, maximum=self._maximum(shard, recipe))[0]
        if is_watched():
            show_gathered(self.parameter.module, self.parameter.name, shard, packed)
        return tuple(part.contiguous() for part in packed[:3] if part is not None), packed.format

    def _maximum(self, shard: Tensor, recipe: Recipe) -> Tensor | None:
        """The largest magnitude of a matrix whose rows are spread over the ranks."""
        if not format_of(recipe).has_outer_scale or shard.dim() == 3:
            return None
        maximum = matrix_maxima(casts.row_maxima(shard))
        dist.all_reduce(maximum, dist.ReduceOp.MAX, self.parameter.group)
        return maximum

    @torch.no_grad()
    def after(self, parts: tuple[Tensor, ...], format: Format | None, dtype: torch.dtype, *, out: Any = None) -> Any:
        """The whole weight the first time, and from then on its new values, in the same tensor."""
        if format is None:
            values = parts[0]
        else:
            outer = parts[2] if format.has_outer_scale else None
            values = casts.unpack(Packed(parts[0], parts[1], outer, format, self.parameter.shard_shape[-1]), dtype)
            values = values.view(-1, *self.parameter.shard_shape[1:])
        if self.whole is None:
            self.whole = values.clone() if format is None else values
            return self.whole, (self.whole,)
        self.whole.data.copy_(values)  # Autograd has saved views of it, whose version must stay.
        return None
