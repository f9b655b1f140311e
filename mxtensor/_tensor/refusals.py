"""Finds what an operator writes to, and refuses the writes that would be lost."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mxtensor import _compat

RUNNING_STATISTICS = ("running_mean", "running_var")


class RefusedWrite(RuntimeError):
    def __init__(self, message: str, target: Tensor | None = None) -> None:
        super().__init__(message)
        self.target = target


class NeedsDenseMemory(RuntimeError):
    pass


def refuse_write(operator: object, target: Tensor, through_view: bool) -> RefusedWrite:
    if through_view:
        return RefusedWrite(
            f"{operator} cannot write through this view of a packed tensor: it cuts a block or rearranges the scales; "
            "slice at multiples of the block size, copy the whole tensor, or .clone() the view",
            target,
        )
    lora = ". To merge LoRA adapters, call mxtensor.integrations.peft.merge_lora" if "peft" in sys.modules else ""
    return RefusedWrite(
        f"{operator} would change a packed tensor in place; compute on q.dequantize(), "
        f"and store the result with q.copy_(result){lora}",
        target,
    )


def written_by(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that it may write to. Collectives and batch norms do not say so in their schemas."""
    arguments = _compat.schema_of(operator).arguments
    values = dict(zip([argument.name for argument in arguments], args, strict=False)) | kwargs
    if operator.namespace == "c10d" or operator.overloadpacket is torch.ops.aten.set_:  # `set_` makes an alias.
        names = list(values)
    else:
        names = [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write]
    if "momentum" in values and values.get("training", True):
        names += [name for name in RUNNING_STATISTICS if name not in names]
    return [leaf for leaf in _compat.tree_leaves([values.get(name) for name in names]) if isinstance(leaf, Tensor)]


def can_be_tried(operator: Any, target: Tensor) -> bool:
    """Whether it can run on a copy, to see if it changes anything, and leave no other trace."""
    if operator.namespace != "aten" or operator.overloadpacket is torch.ops.aten.set_:
        return False
    return torch.Tag.nondeterministic_seeded not in operator.tags or target.numel() == 0


def is_unchanged(after: Tensor, before: Tensor) -> bool:
    if (after.shape, after.stride()) != (before.shape, before.stride()):
        return False
    return bool(((after == before) | (after.isnan() & before.isnan())).all())
