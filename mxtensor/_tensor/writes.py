"""The ways to change a packed tensor: `copy_`, assignment to a slice, and assignment to `.data`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mxtensor._formats import E2M1, E4M3
from mxtensor._ops import casts
from mxtensor._tensor.base import PART_NAMES, BlockScaledTensor, Parts, handles, has_values
from mxtensor._tensor.classes import quantize
from mxtensor._tensor.fallback import refuse_write

aten = torch.ops.aten


@handles(aten.copy_.default)
def copy_(target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if not isinstance(target, BlockScaledTensor):
        return NotImplemented
    if target._spec.read_only:
        raise RuntimeError(
            "copy_ cannot write through this view of a packed tensor: it cuts a block or rearranges the scales; "
            f"slice at multiples of {target.format.block} along the blocked axis, or copy the whole tensor"
        )
    source = source.expand(target.shape)
    if isinstance(source, BlockScaledTensor) and _has_same_blocks(target, source):
        packed = source
    else:
        packed = _quantized_for(target, source.dequantize() if isinstance(source, BlockScaledTensor) else source)
    parts: Parts = packed._arranged(target._spec.layout)._parts
    for index, (old, new) in enumerate(zip(target._parts, parts, strict=True)):
        if old is not None and new is not None and (index < 2 or not target._spec.shares_rows):
            old.copy_(new, non_blocking)
    if target._input_scale is None and target.activations == packed.activations and target._base is None:
        target._input_scale = None if parts.input_scale is None else parts.input_scale.to(target.device, copy=True)
    # The product operator saves the parts for backward, so they must show that they have changed.
    owners = [q for q in (target, target._base) if isinstance(q, BlockScaledTensor)]
    torch.autograd.graph.increment_version([q._data for q in owners])
    return target


def _has_same_blocks(target: BlockScaledTensor, source: BlockScaledTensor) -> bool:
    if source._spec[:2] != target._spec[:2]:
        return False
    if target._global_scale is None or source._global_scale is None or not target._spec.shares_rows:
        return True
    return has_values(target._data) and torch.equal(target._global_scale, source._global_scale.to(target.device))


def _quantized_for(target: BlockScaledTensor, dense: Tensor) -> BlockScaledTensor:
    dense, spec, kept = dense.to(target.device, target.dtype), target._spec, target._global_scale
    if kept is None or not spec.shares_rows:
        return quantize(dense, spec.format, spec.axis, spec.scale_rule)
    # The rest of each row depends on its global scale, so the new values must fit under it.
    largest = kept * (E2M1.max * E4M3.max * (1 + torch.finfo(torch.bfloat16).eps))
    if has_values(kept) and (casts.row_maxima(dense.movedim(spec.axis, -1)) > largest).any():
        raise RuntimeError(
            "copy_ into part of the blocked axis keeps the rows' global scale, and these values are too "
            "large for it; copy whole rows, or quantize with a larger global_scale"
        )
    return quantize(dense, spec.format, spec.axis, spec.scale_rule, kept.movedim(-1, spec.axis))


@handles(Tensor.__setitem__)
def set_item(target: Tensor, index: Any, value: Any) -> Any:
    if not isinstance(target, BlockScaledTensor):
        return NotImplemented
    entries = index if isinstance(index, tuple) else (index,)
    basic = all(entry is None or entry is ... or type(entry) in (int, slice) for entry in entries)
    view = target[index] if basic else None
    if not isinstance(view, BlockScaledTensor):
        raise refuse_write("assigning to these indices (__setitem__)")
    value = value if isinstance(value, Tensor) else torch.tensor(value)
    while value.dim() > view.dim() and value.shape[0] == 1:
        value = value[0]
    view.copy_(value)
    return None


@handles(torch._has_compatible_shallow_copy_type)
def can_set_data(target: Tensor, source: Tensor) -> Any:
    # `Module.to` asks this, and replaces a parameter whose `.data` it cannot assign, as after `.double()`.
    return NotImplemented if type(target) is type(source) else False


@handles(Tensor.data.__set__)  # type: ignore[attr-defined]
def set_data(target: Tensor, source: Tensor) -> None:
    # torch's own assignment would swap the shape and leave the old bytes behind it.
    if type(target) is not type(source):
        raise TypeError(
            f"cannot assign a {type(source).__name__} to the .data of a {type(target).__name__}; "
            "replace the parameter, or use copy_"
        )
    Tensor.data.__set__(target, source)  # type: ignore[attr-defined]
    for name in (*PART_NAMES, "_spec"):
        setattr(target, name, getattr(source, name))
