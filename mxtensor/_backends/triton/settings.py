"""Launch settings by architecture and shape. Nothing is tuned at run time, and Triton is not imported here.

A sweep times `candidates(problem)` one by one, each under `override`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from mxtensor._backends.interface import Device, describe_device
from mxtensor._backends.selection import forget_choices


class CastTile(NamedTuple):
    rows: int  # At most 128.
    width: int  # Values along the blocked axis; at least 32.
    warps: int = 4


_forced: Any = None
_imitated: Device | None = None


@contextmanager
def imitating(device: Device) -> Iterator[None]:
    """Plans work on CPU tensors as for `device`, so that tests can interpret or compile what it would run."""
    global _imitated
    previous, _imitated = _imitated, device
    forget_choices()
    try:
        yield
    finally:
        _imitated = previous
        forget_choices()


def planned_for(device: Device) -> Device:
    return _imitated or device


def device_of(tensor: Tensor) -> Device:
    return planned_for(describe_device(tensor.device))


def cast_tile(operation: str, device: Device, rows: int, length: int, transposed: bool) -> CastTile:
    """`transposed` says that memory runs down the rows, and not along the blocks."""
    if isinstance(_forced, CastTile):
        return _forced
    if device.type == "cpu":  # The interpreter's cost is mostly per program.
        return CastTile(8, 1024) if rows <= 8 else CastTile(64, 128)
    if transposed:
        return CastTile(64, 64)
    if operation == "row_maxima":
        return CastTile(1, 2048) if length > 512 else CastTile(16, 128)
    return CastTile(1, 1024) if rows < 16 else CastTile(32, 128)
