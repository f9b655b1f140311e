"""What the launchers share: the cards they serve, and the structs of kernels/gpu/tensors.h."""

from __future__ import annotations

from torch import Tensor

from mxtensor._backends.interface import Device
from mxtensor._formats import FLOAT_DTYPES

AMD_ARCHS = ("gfx942", "gfx950")
TYPE_CODES = {dtype: code for code, dtype in enumerate(FLOAT_DTYPES)}

# Addresses and sizes are 64-bit integers, so no struct has padding.
DENSE, ROWS, GROUPS = "4q", "3q", "2q"


def card_declines(device: Device) -> str | None:
    if device.capability >= 80 or device.arch in AMD_ARCHS:
        return None
    return f"it needs sm_80 or later, gfx942 or gfx950, and the tensors are on {device}"


def dense_fields(tensor: Tensor | None) -> tuple[int, ...]:
    """A matrix, or what broadcasts to one."""
    if tensor is None:
        return 0, 0, 0, 0
    strides = [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.data_ptr(), TYPE_CODES[tensor.dtype], *(0, 0, *strides)[-2:]


def rows_fields(tensor: Tensor | None) -> tuple[int, ...]:
    """The address, group stride and row stride of a matrix or a stack of them."""
    return (0, 0, 0) if tensor is None else (tensor.data_ptr(), *(0, *tensor.stride())[-3:-1])


def groups_fields(offsets: Tensor | None) -> tuple[int, ...]:
    return (0, 0) if offsets is None else (offsets.data_ptr(), offsets.shape[0])
