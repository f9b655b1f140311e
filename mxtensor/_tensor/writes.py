"""The ways to change a packed tensor: `copy_`, assignment to a slice, and assignment to `.data`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from mxtensor import _compat
from mxtensor._ops import casts
from mxtensor._tensor import copies, fallback, followers, input_scales
from mxtensor._tensor.base import BlockScaledTensor, Parts, handles
from mxtensor._tensor.classes import quantize
from mxtensor._tensor.pointers import has_values

aten = torch.ops.aten


@handles(aten.copy_.default)
def copy_(target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if not isinstance(target, BlockScaledTensor) or target._spec.read_only:
        return NotImplemented
    source = source.expand(target.shape)
    parts = _parts_for(target, source)
    adoption = []
    if parts.input_scale is not None and target._input_scale is None:
        adoption = input_scales.plan_adoption(target, parts.input_scale)
    if has_values(target._data) and followers.is_followed(target._data):
        _store_and_refresh(target, parts)
    else:
        _store(target, parts, non_blocking)
    for attributes, scale in adoption:
        attributes["_input_scale"] = scale
    # The product operator saves the parts for backward, so they must show that they have changed.
    torch.autograd.graph.increment_version(target._parts.present())
    return target


def _parts_for(target: BlockScaledTensor, source: Tensor) -> Parts:
    """What to store. None stands for a part that stays as it is."""
    if not isinstance(source, BlockScaledTensor):
        packed = _quantized_for(target, source)
    elif not _has_same_blocks(target, source):
        packed = _quantized_for(target, source.dequantize())
    elif _compat.is_alias_of(target._data, source._data):
        packed = copies.clone(source)  # The two may overlap.
    else:
        packed = source
    parts = packed._arranged(target._spec.layout)._parts._replace(input_scale=_input_scale_for(target, source))
    return parts._replace(global_scale=None) if target._spec.shares_rows else parts


def _input_scale_for(target: BlockScaledTensor, source: Tensor) -> Tensor | None:
    if not isinstance(source, BlockScaledTensor) or source.activations != target.activations:
        return None
    old, new = target._input_scale, source._input_scale
    if new is None or target.numel() == 0:
        return None
    if source.axis != target.axis:  # It scales the inputs of another product.
        return None
    if old is None or not target._spec.shares_rows:
        return new
    if has_values(old) and not torch.equal(old, new.to(old.device)):
        raise RuntimeError(
            "copy_ into part of a packed tensor's rows keeps their static input scale, and these values have another; "
            "copy whole rows, or copy q.dequantize()"
        )
    return None


def _store(target: BlockScaledTensor, parts: Parts, non_blocking: bool = False) -> None:
    for old, new in zip(target._parts, parts, strict=True):
        if old is not None and new is not None:
            old.copy_(new, non_blocking)


def _store_and_refresh(target: BlockScaledTensor, parts: Parts) -> None:
    before = target._parts.map(Tensor.clone)
    if target._spec.shares_rows:
        before = before._replace(global_scale=None, input_scale=None)
    _store(target, parts)
    if not followers.refresh(target._data):
        _store(target, before)
        followers.refresh(target._data)
        raise RuntimeError(
            "copy_ would give different scales to rows of a packed tensor that a live view has joined; "
            "delete that view, or .clone() it"
        )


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
    largest = kept * (target.format.largest * (1 + torch.finfo(torch.bfloat16).eps))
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
        return NotImplemented
    value = value if isinstance(value, Tensor) else torch.tensor(value)
    while value.dim() > view.dim() and value.shape[0] == 1:
        value = value[0]
    view.copy_(value)
    return None


for _dropout in fallback.CHANNEL_DROPOUTS:
    handles(_dropout)(partial(fallback.channel_dropout, _dropout))


@handles(_compat.takes_data_of)
def can_set_data(target: Tensor, source: Tensor) -> Any:
    # `Module.to` asks this, and replaces a parameter whose `.data` it cannot assign, as after `.double()`.
    return NotImplemented if type(target) is type(source) else False


@handles(Tensor.data.__set__)  # type: ignore[attr-defined]
def set_data(target: BlockScaledTensor, source: Any) -> None:
    # torch's own assignment would swap the shape and leave the old bytes behind it.
    if type(target) is not type(source):
        raise TypeError(
            f"cannot assign a {type(source).__name__} to the .data of a {type(target).__name__}; "
            "replace the parameter, or use copy_"
        )
    Tensor.data.__set__(target, source)  # type: ignore[attr-defined]
    target.__dict__ = dict(vars(target))  # It no longer awaits an input scale for its former parts.
    target._hold(source._parts, source._spec)
