"""A decoder layer's arguments in one decoding step, as the inputs of a compiled program."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxtensor._runtime.base import Unfused
from mxtensor._runtime.operands import plain
from mxtensor._runtime.programs import Input

MASK = "attention_mask"
CONSTANT_TYPES = (bool, int, float, str, type(None))


class Form(NamedTuple):
    """All that a program depends on in the arguments."""

    values: tuple[tuple[str, Any], ...]  # By name: a constant, or `Tensor` where one goes, alone or in a tuple.
    inputs: tuple[Input, ...]


class Arguments(NamedTuple):
    """Those besides the hidden states and the cache. A model gives most layers the same ones."""

    key: tuple[Any, ...]
    given: tuple[Any, ...]  # Held, so that the ids in `key` stay theirs.
    form: Form
    tensors: list[Tensor]


_last = [Arguments((), (), Form((), ()), [])]


def arguments_of(given: dict[str, Any], batch: int, length: int) -> Arguments:
    key = batch, length, *given, *map(id, given.values())
    arguments = _last[0]
    if arguments.key != key:
        arguments = _last[0] = Arguments(key, tuple(given.values()), *_converted(given, batch, length))
    return arguments


def _converted(given: dict[str, Any], batch: int, length: int) -> tuple[Form, list[Tensor]]:
    mask = given.get(MASK)
    if mask is None:  # So that padded and unpadded batches share a program.
        mask = torch.ones((batch, 1, 1, length), dtype=torch.bool, device="cpu")
    tensors: list[Tensor] = []
    values = tuple((name, _taken(value, batch, tensors)) for name, value in ({MASK: 0} | given | {MASK: mask}).items())
    if tensors[0].shape != (batch, 1, 1, length):
        raise Unfused
    inputs = [Input(("batch", 1, 1, "length"), mask.dtype)]
    inputs += [Input(("batch", *tensor.shape[1:]), tensor.dtype) for tensor in tensors[1:]]
    return _interned(Form(values, tuple(inputs))), tensors


@cache
def _interned(form: Form) -> Form:
    """Equal forms are one object, which is quick to compare."""
    return form


def _taken(value: Any, batch: int, tensors: list[Tensor]) -> Any:
    """An argument's form. Its tensors are added to `tensors`, with a row for each sequence."""
    if type(value) in CONSTANT_TYPES:
        return value
    if type(value) is tuple:
        return tuple(_taken(each, batch, tensors) for each in value)
    if not plain(value).is_cpu or value.shape[:1] not in ((1,), (batch,)):
        raise Unfused
    tensors.append((value if len(value) == batch else value.expand(batch, *value.shape[1:])).contiguous())
    return Tensor
