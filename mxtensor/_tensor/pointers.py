"""The ways to a tensor's memory that pass by the dispatcher. A packed tensor's own storage is a null pointer."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from mxtensor import _compat


class _StandIn(torch.UntypedStorage):
    def data_ptr(self) -> NoReturn:
        # safetensors asks for it before it reads a tensor's address.
        raise RuntimeError("a packed tensor has no dense storage; pass q.dequantize(), or save it with mxtensor.save")


class WithoutMemory(Tensor):
    """A tensor that holds no dense values. Its maker calls `_compat.forbid_data_ptr`, to stop C++ callers."""

    _data: Tensor

    def dequantize(self) -> Tensor:
        raise NotImplementedError

    def _as_it_is(self) -> WithoutMemory:
        """An alias that a later assignment to this tensor's `.data` leaves alone."""
        return self

    def data_ptr(self) -> int:
        """An identity, by which accelerate finds tied weights. It is negative, since it is not the values' address."""
        return -self._data.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        with _compat.without_subclass_functions():
            null = super().untyped_storage()
        if type(self._data) is not Tensor:  # A tracer's stand-in.
            return null
        # `set_` would take the null one, and make a dense tensor of it.
        if "stand_in" not in vars(null):
            vars(null)["stand_in"] = _StandIn(null.nbytes(), device="meta")
        return vars(null)["stand_in"]

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        return dlpack_of_copy(self.dequantize, copy, options)

    @property
    def __cuda_array_interface__(self) -> NoReturn:  # type: ignore[override]
        raise AttributeError("a packed tensor has no dense memory to share; pass q.dequantize()")

    def apply_(self, *args: Any) -> NoReturn:
        raise RuntimeError("a packed tensor has no dense memory to apply a function to; use q.dequantize()")

    map_ = map2_ = apply_  # type: ignore[assignment]


def has_values(tensor: Tensor) -> bool:
    """False for meta tensors and a tracer's stand-ins."""
    return type(tensor) is Tensor and not tensor.is_meta


def dlpack_of_copy(decode: Any, copy: bool | None, options: dict[str, Any]) -> Any:
    if not copy:
        raise BufferError("a packed tensor has no dense memory to share; pass q.dequantize(), or ask for copy=True")
    return decode().__dlpack__(copy=True, **options)


def _takes_data_of(target: Tensor, source: Tensor) -> bool:
    if isinstance(source, WithoutMemory) and type(target) is not type(source):
        raise TypeError(
            f"cannot assign a packed tensor to the .data of a {type(target).__name__}; replace the parameter, as in "
            "layer.weight = nn.Parameter(q, requires_grad=False), or assign q.dequantize()"
        )
    return _compat.run_composite(_compat.aten_takes_data_of, target, source)


# `dense.data = q` calls no hook of `q`'s, but it asks this operator. Only subclasses and modes have this key.
_LIBRARY = torch.library.Library("aten", "IMPL")
_LIBRARY.impl(_compat.aten_takes_data_of, _takes_data_of, "PythonTLSSnapshot")
