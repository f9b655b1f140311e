"""Pickles and deep copies. A pickle holds canonical bytes and plain values, so it loads with `weights_only`."""

import copy
from typing import Any

import torch
from torch import Tensor

from mxtensor._formats import Format, resolve_rule
from mxtensor._layouts import CANONICAL
from mxtensor._ops import library
from mxtensor._pickles import _restore
from mxtensor._tensor.base import PART_NAMES, BlockScaledTensor, Parts, Spec, handles

PICKLE_VERSION = 1


def _unpickle(version: int, state: dict[str, Any]) -> BlockScaledTensor:
    if version != PICKLE_VERSION:
        raise ValueError(f"this tensor was saved in pickle format {version}, which is newer; upgrade mxtensor")
    format, shape, axis = Format.named(state["format"]), tuple(state["shape"]), state["axis"]
    parts = Parts(*(state[name] for name in Parts._fields))
    data, scale, global_scale, input_scale = parts
    if data is None or not 0 <= axis < len(shape) or tuple(data.shape[:-1]) != (*shape[:axis], *shape[axis + 1 :]):
        raise ValueError(f"a saved {format} tensor of shape {shape} does not match its data; the file is damaged")
    library.check_packed(data, scale, global_scale, format, shape[axis])
    library.check_float(state["dtype"], "a saved tensor's dtype")
    activations = state["activations"] and Format.named(state["activations"])
    if input_scale is not None:
        library.check_global_scale(activations, input_scale, data.shape[:-1])
    spec = Spec(format.name, axis, resolve_rule(format, state["scale_rule"]), activations.name if activations else None)
    tensor = BlockScaledTensor._wrap(parts, spec, shape, state["dtype"])
    if state["parameter"]:
        return torch.nn.Parameter(tensor, state["requires_grad"])  # type: ignore[return-value]
    return tensor.requires_grad_(state["requires_grad"])  # type: ignore[return-value]


# Files name both as members of `mxtensor`, whatever moves below it.
torch.serialization.add_safe_globals([_unpickle, _restore])


def _reduce(q: BlockScaledTensor, protocol: int) -> tuple[Any, ...]:
    library.check_not_freed(*q._parts)
    canonical = q._arranged(CANONICAL)
    if q._spec.shares_rows or q._spec.read_only:
        canonical = canonical.detach().clone()  # type: ignore[assignment]
    state = {
        **canonical._parts._asdict(),
        **{name: getattr(q._spec, name) for name in ("format", "axis", "scale_rule", "activations")},
        "shape": list(q.shape),
        "dtype": q.dtype,
        "requires_grad": q.requires_grad,
        "parameter": isinstance(q, torch.nn.Parameter),
    }
    return _unpickle, (PICKLE_VERSION, state)


BlockScaledTensor.__reduce_ex__ = _reduce  # type: ignore[assignment]


@handles(Tensor.__deepcopy__)
def _deep_copy(q: BlockScaledTensor, memo: dict[int, Any]) -> Tensor:
    twin = q.detach().clone().requires_grad_(q.requires_grad)
    twin.grad = copy.deepcopy(q.grad, memo) if q.is_leaf else None
    others = {name: value for name, value in vars(q).items() if name not in (*PART_NAMES, "_spec")}
    vars(twin).update(copy.deepcopy(others, memo))
    return twin
