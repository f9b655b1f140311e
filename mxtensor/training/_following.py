"""Follows a module's weights through one call, on their way from parameters to the operands of products.

A view or a copy carries its `Mark` as an attribute. That survives a graph break, and torch.compile guards on it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxtensor import _compat
from mxtensor.training._sharded import is_sharded
from mxtensor.training._target import Target

MARK = "_mxtensor_mark"
# Calls whose result holds the values of their first argument. The last line is how a DTensor is gathered.
COPIES = frozenset(
    "__deepcopy__ __get__ __getitem__ H T _to_copy adjoint alias as_strided bfloat16 broadcast_to chunk clone "
    "contiguous cpu cuda data detach expand expand_as flatten flip float gather getitem half index_select mH mT "
    "moveaxis movedim narrow narrow_copy pad permute positive repeat repeat_interleave requires_grad_ reshape "
    "reshape_as select split split_with_sizes squeeze swapaxes swapdims t tensor_split tile to transpose type type_as "
    "unbind unflatten unsqueeze view view_as "
    "_wrap_tensor_autograd all_gather_into_tensor full_tensor redistribute to_local wait_tensor".split()
)
JOINS = frozenset("cat concat concatenate hstack row_stack stack vstack".split())
# Calls that take no more than a shape, a dtype or a few rows from a weight.
INCIDENTAL = ("_like", "new_", "embedding")


class Tracked:
    """A weight, and what has become of it in this call."""

    def __init__(self, name: str, tensor: Tensor, target: Target, is_borrowed: bool) -> None:
        self.name = name
        self.tensor = tensor
        self.target = target
        self.is_borrowed = is_borrowed  # It belongs to a module below, whose own forward may well multiply by it.
        self.is_reached = False
        self.is_touched = False  # By a call that is not understood.
        self.fault = ""
        # The rest is for products inside an autograd.Function.
        self.shapes: tuple[tuple[int, int], ...] = ()  # (out, in), as it was multiplied.
        self.has_inputs_last = True
        self.owes_input_gradient = False
        self.owes_weight_gradient = False


class Mark(NamedTuple):
    """The weights whose values a tensor holds. It has none once a quantized product has claimed it."""

    weights: tuple[Tracked, ...]
    is_changed: bool = False  # Then it is computed from them, and no mere copy.
    is_relaid: bool = False  # Whether a copy has made its other axis the contiguous one.

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # A tensor that outlives the call is stored without it.

    def carried(self, source: Tensor, result: Tensor, name: str) -> "Mark":
        if name not in ("contiguous", "clone") or source.dim() < 2:
            return self
        is_turned = (source.stride(-1) == 1) != (result.stride(-1) == 1)
        return Mark(self.weights, self.is_changed, self.is_relaid != is_turned)


class Follower:
    def __init__(self, weights: Sequence[Tracked]) -> None:
        self.weights = weights

    def noted(self, tensor: Any) -> Mark | None:
        """The mark of a weight itself, or of what a call in plain sight has made of one."""
        if not isinstance(tensor, Tensor):
            return None
        for weight in self.weights:
            if tensor is weight.tensor or tensor is _compat.local_tensor(weight.tensor):
                return Mark((weight,))
        return getattr(tensor, MARK, None) or None

    def mark_of(self, tensor: Any) -> Mark | None:
        """It also finds views that were made out of sight, such as `.T` and `.to_local()` under torch.compile."""
        mark = self.noted(tensor)
        if mark is not None or not isinstance(tensor, Tensor):
            return mark
        if torch.compiler.is_dynamo_compiling():
            name, source = _compat.traced_source(tensor)
            mark = self.mark_of(source) if name in COPIES else None
            return None if mark is None else mark.carried(source, tensor, name)
        if is_sharded(tensor):
            return self.mark_of(_compat.local_tensor(tensor))
        for weight in self.weights:
            if _lies_in(tensor, _compat.local_tensor(weight.tensor)):
                return Mark((weight,))
        return None

    def claim(self, tensor: Tensor) -> Tensor:
        """Answers `_products.claimed` with a view that is followed no further."""
        mark = self.mark_of(tensor)
        if mark is None:
            return tensor
        for weight in mark.weights:
            weight.is_reached = True
        view = tensor.view_as(tensor)
        setattr(view, MARK, Mark(()))
        return view

    def follow(self, name: str, arguments: Sequence[Any], result: Any) -> None:
        """Notes a call that has been made, and was no quantized product."""
        if not arguments or not isinstance(result, (Tensor, tuple, list)):
            return
        if name in JOINS:
            self._note(result, self._joined(arguments[0]))
        elif name == "copy_":
            self._note(result, self.mark_of(arguments[1]))
        elif name not in COPIES:
            self._follow_computation(name, arguments, result)
        elif (mark := self.noted(arguments[0])) is not None:
            for part in result if isinstance(result, (tuple, list)) else (result,):
                if isinstance(part, Tensor):
                    self._note(part, mark.carried(arguments[0], part, name))

    def _joined(self, parts: Sequence[Tensor]) -> Mark | None:
        """Weights that are joined make one weight, if they have one recipe and nothing else is among them."""
        marks = [mark for mark in [self.mark_of(part) for part in parts] if mark is not None]
        weights = [weight for mark in marks for weight in mark.weights]
        if not weights:
            return marks[0] if marks else None
        is_alike = all(weight.target.recipe == weights[0].target.recipe for weight in weights)
        is_pure = len(marks) == len(parts) and all(mark.weights and not mark.is_changed for mark in marks)
        return Mark(tuple(weights), not (is_alike and is_pure))

    def _follow_computation(self, name: str, arguments: Sequence[Any], result: Any) -> None:
        for argument in arguments:
            mark = self.noted(argument)
            if mark is None or any(word in name for word in INCIDENTAL):
                continue
            for weight in mark.weights:
                weight.is_touched = True
            if isinstance(result, Tensor) and result is not argument and result.shape == argument.shape:
                self._note(result, Mark(mark.weights, True))

    def _note(self, tensor: Any, mark: Mark | None) -> None:
        if mark is None or any(
            tensor is _compat.local_tensor(each.tensor) or tensor is each.tensor for each in self.weights
        ):
            return
        setattr(tensor, MARK, mark)
        if is_sharded(tensor) and not torch.compiler.is_compiling():
            self._note(_compat.local_tensor(tensor), mark)


def _lies_in(view: Tensor, weight: Tensor) -> bool:
    """Sharding and DistributedDataParallel can put many weights in one storage."""
    if not (_compat.has_storage(view) and _compat.has_storage(weight) and _compat.is_alias_of(view, weight)):
        return False
    last = sum((size - 1) * stride for size, stride in zip(weight.shape, weight.stride(), strict=True))
    return view.dtype == weight.dtype and 0 <= view.storage_offset() - weight.storage_offset() <= max(last, 0)
