"""Casts that outlive one product: of an input that several share, and of weights from one microbatch to the next.

Neither `_version` nor a hook sees every write, so a cast is used again only if its tensor's rows hash as they did.
Compiled code uses none of this: the compiler merges equal casts by itself.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from mxtensor import _compat
from mxtensor._ops.library import PLAIN_TYPES, check_not_freed
from mxtensor._ops.training import row_hashes
from mxtensor.training._recipe import Recipe

RECENT_INPUTS = 2  # Latent attention makes one other product between the two that share its input.

Pair = tuple[Any, Any]  # Packed rows and packed columns; None for those that are not wanted.
Caster = Callable[[bool, bool], Pair]


class Casts:
    """What has been cast of a tensor, and the `evidence` of the values that it had then."""

    def __init__(self, evidence: list[Tensor]) -> None:
        self.evidence = evidence
        self.clear()

    def clear(self, *_: object) -> None:
        self.rows = self.columns = None

    def matches(self, evidence: list[Tensor]) -> bool:
        return len(evidence) == len(self.evidence) and all(map(torch.equal, evidence, self.evidence))

    def get(self, cast: Caster, by_row: bool, by_column: bool) -> Pair:
        """Makes only what is missing."""
        rows, columns = cast(by_row and self.rows is None, by_column and self.columns is None)
        self.rows = self.rows or rows
        self.columns = self.columns or columns
        return self.rows if by_row else None, self.columns if by_column else None


def _place(tensor: Tensor) -> Hashable:
    """Where in its storage a tensor lies, and the stream that its casts would be ready on."""
    stream = _compat.current_stream(tensor.device.index) if tensor.is_cuda and type(tensor) in PLAIN_TYPES else None
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, stream


def _identity(tensor: Tensor) -> Hashable:
    return weakref.ref(tensor.untyped_storage()), _place(tensor), _compat.version_of(tensor)


class _Input:
    """One input. Its casts are dropped with its memory."""

    def __init__(self, origin: Tensor, key: Hashable, evidence: list[Tensor]) -> None:
        self.key = key
        self.casts = Casts(evidence)
        self.readers: list[Hashable] = []
        self.alive = weakref.ref(origin.untyped_storage(), self.casts.clear)


class _Recent(threading.local):
    def __init__(self) -> None:
        self.inputs: deque[_Input] = deque(maxlen=RECENT_INPUTS)


_recent = _Recent()
_weights: weakref.WeakKeyDictionary[Any, dict[Hashable, Casts]] = weakref.WeakKeyDictionary()


def _can_track(*tensors: Tensor | None) -> bool:
    return all(each is None or (_compat.has_storage(each) and not each.is_inference()) for each in tensors)


def shared_casts(x: Tensor, origin: Tensor, weight: Tensor, offsets: Tensor | None, recipe: Recipe) -> Casts | None:
    """The casts of the matrix `x`, a reshaped or narrowed `origin`, for all recent products that have read it.

    To compare hashes would make a GPU wait, so there `_version` decides, as it does for autograd. A weight that
    comes again starts afresh, since it is in another step, whose batch may have been written to the same buffer.
    """
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or torch.jit.is_tracing():
        return None
    if not _can_track(origin, weight, offsets):
        return None
    check_not_freed(offsets)
    # A selective checkpoint must meet the same operators in both passes, so nothing crosses into a mode.
    modes = tuple(map(weakref.ref, _compat.dispatch_modes()))
    key = _identity(origin), x.shape, x.dtype, None if offsets is None else _identity(offsets), recipe, modes
    reader = weakref.ref(weight.untyped_storage()), weight.storage_offset()
    with _compat.without_modes():
        is_readable = x.is_cpu and type(x) in PLAIN_TYPES
        evidence = [row_hashes(x.detach()), *([] if offsets is None else [offsets.clone()])] if is_readable else []
        found = next((each for each in _recent.inputs if each.key == key), None)
        if found is not None:
            _recent.inputs.remove(found)
        if found is None or reader in found.readers or not found.casts.matches(evidence):
            found = _Input(origin, key, evidence)
    found.readers.append(reader)
    _recent.inputs.append(found)
    return found.casts


def _may_cache(weight: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(weight) not in PLAIN_TYPES or weight.is_meta:
        return False
    if weight.is_cuda and torch.cuda.is_current_stream_capturing():  # A replay would run no check.
        return False
    return not any(map(_compat.is_stand_in_mode, _compat.dispatch_modes()))


def weight_casts(
    weight: Tensor, recipe: Recipe, maximum: Tensor | None, cast: Caster, by_row: bool, by_column: bool
) -> Pair:
    """`cast(by_row, by_column)`, or under `cache_weights` what that gave for the same values."""
    if not recipe.cache_weights or not (by_row or by_column) or not _may_cache(weight):
        return cast(by_row, by_column)
    known = _weights.setdefault(weight.untyped_storage(), {})
    key = _place(weight), recipe, torch.is_inference_mode_enabled()
    with _compat.without_modes():
        evidence = [row_hashes(weight.detach()), *([] if maximum is None else [maximum])]
        if key not in known or not known[key].matches(evidence):
            known[key] = Casts(evidence)
    # A selective checkpoint that saw a cast in one pass only would hand back the wrong results.
    is_hidden = any(map(_compat.is_selective_checkpoint, _compat.dispatch_modes()))
    with _compat.without_modes() if is_hidden else nullcontext():
        return known[key].get(cast, by_row, by_column)


def forget_weights() -> None:
    _weights.clear()
