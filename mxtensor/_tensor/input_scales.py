"""Gives a static input scale to a weight that had none, and to all of its views.

The other parts exist from the start, and views share them. This one arrives with `copy_`, from a calibrated weight.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from mxtensor._tensor import followers


class _Attributes(dict[str, Any]):
    """A tensor's `__dict__`, which takes the weak reference that would stop `Module.to` if the tensor had it."""


def await_scale(q: Any) -> None:
    """Notes a tensor that has no static scale for activations that could take one."""
    q.__dict__ = attributes = _Attributes(vars(q))
    waiting = vars(q._data.untyped_storage()).setdefault("without_input_scale", weakref.WeakValueDictionary())
    waiting[id(attributes)] = attributes


def _waiting(q: Any) -> list[dict[str, Any]]:
    if type(q._data) is not Tensor:  # A tracer's stand-in.
        return [vars(q)]
    return list(vars(q._data.untyped_storage())["without_input_scale"].values())


def _rows_of(codes: Tensor, whole: Tensor, per_row: Tensor) -> Tensor | None:
    """The view of `per_row` that goes with `codes`, a view of `whole`. None unless its rows lie within those."""
    if (codes.shape, codes.stride(), codes.storage_offset()) == (whole.shape, whole.stride(), whole.storage_offset()):
        return per_row
    if codes.numel() == 0:
        return per_row.new_empty((*codes.shape[:-1], 1))
    if whole.numel() == 0 or any(
        size > 1 and stride != row_stride * whole.shape[-1]
        for size, stride, row_stride in zip(whole.shape[:-1], whole.stride(), per_row.stride(), strict=False)
    ):
        return None
    pitch, rows = whole.shape[-1], codes.shape[:-1]
    first, column = divmod(int(codes.storage_offset() - whole.storage_offset()), pitch)
    strides = [stride if size > 1 else 0 for size, stride in zip(rows, codes.stride(), strict=False)]
    last = first + sum((size - 1) * stride // pitch for size, stride in zip(rows, strides, strict=True))
    if first < 0 or last >= per_row.numel() or column + codes.shape[-1] > pitch or any(s % pitch for s in strides):
        return None
    return per_row.as_strided((*rows, 1), (*[stride // pitch for stride in strides], 1), first)


def plan_adoption(q: Any, scale: Tensor) -> list[tuple[dict[str, Any], Tensor]]:
    """The attributes of each tensor that shares `q`'s codes, and its part of a copy of `scale`."""
    per_row = torch.empty_like(q._data[..., :1], dtype=scale.dtype) if q.numel() else scale.to(q.device, copy=True)
    per_row.copy_(scale)
    plan = [(attributes, _rows_of(attributes["_data"], q._data, per_row)) for attributes in _waiting(q)]
    plan = [(attributes, rows) for attributes, rows in plan if attributes["_input_scale"] is None]
    if any(rows is None for _, rows in plan) or (type(q._data) is Tensor and followers.has_copies_of(q._data)):
        raise RuntimeError(
            "copy_ cannot give a static input scale to a part of a packed tensor, or to one with a live view that "
            "regroups its rows; copy the whole tensor, or load it with load_state_dict(..., assign=True)"
        )
    return plan  # type: ignore[return-value]
