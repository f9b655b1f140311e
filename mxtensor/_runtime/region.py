"""One decoding step of a decoder layer, as a function of plain tensors: its weights, its inputs and its cache.

Layers that are built alike give the same function, and so share one compilation.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mxtensor import _compat
from mxtensor._compat import buffers_of, children_of, parameters_of
from mxtensor._runtime import base
from mxtensor._runtime.attention import PlainCache
from mxtensor._runtime.base import Unfused
from mxtensor._runtime.experts import IMPLEMENTATION, Experts
from mxtensor._runtime.operands import PACKED_TYPES, Parts, plain


def weights_of(layer: nn.Module) -> list[Tensor]:
    """Every plain tensor that the layer holds, in the order in which `_rebuilt` takes them."""
    tensors = []
    for table in (each for module in _all_modules(layer) for each in _tables(module)):
        for value in table.values():
            if type(value) in PACKED_TYPES:
                tensors += value._parts.present()
            elif isinstance(value, Tensor):
                tensors.append(plain(value).detach())
    return tensors


def _all_modules(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for child in children_of(module).values():
        yield from () if child is None else _all_modules(child)


def _tables(module: nn.Module) -> tuple[dict[str, Any], ...]:
    return parameters_of(module), buffers_of(module), vars(module)


def _rebuilt(module: nn.Module, weights: Iterator[Tensor]) -> nn.Module:
    """A copy of the module that holds `weights`, and whose fusions run whoever is tracing."""

    def replaced(value: Any) -> Any:
        if type(value) in PACKED_TYPES:
            return Parts(value._spec, [None if part is None else next(weights) for part in value._parts])
        return next(weights) if isinstance(value, Tensor) else value

    parameters, buffers, attributes = (
        {name: replaced(value) for name, value in table.items()} for table in _tables(module)
    )
    children = {
        name: None if child is None else _rebuilt(child, weights) for name, child in children_of(module).items()
    }
    twin = _compat.module_like(module, attributes, parameters, buffers, children)
    fusion = getattr(attributes.get(base.ATTACHMENT), "found", None)
    if isinstance(fusion, Experts) and attributes["config"]._experts_implementation != IMPLEMENTATION:
        fusion = None
    vars(twin)[_compat.CALL_SLOT] = fusion and partial(_fused_if_possible, fusion, twin)
    return twin


def _fused_if_possible(fusion: base.Fusion, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return fusion(module, *args, **kwargs)
    except Unfused:
        return _compat.call_module(module, *args, **kwargs)


class _OneStepCache(PlainCache):
    """Writes the new keys and values into the last position of a `Room`'s."""

    def __init__(self, index: int, held: Sequence[Tensor]) -> None:
        self.index = index
        self.held = held
        self.updates = 0

    def update(self, keys: Tensor, values: Tensor, index: int, *others: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        self.updates += 1
        if index != self.index:
            raise ValueError("it writes to another layer's cache")
        last = torch.full((1,), self.held[0].shape[0] - 1, device=keys.device)
        for held, new in zip(self.held, (keys, values), strict=True):
            held.index_copy_(0, last, new.permute(2, 0, 1, 3))
        return tuple(held.permute(1, 2, 0, 3) for held in self.held)


class Region(nn.Module):
    """`form` gives the layer's arguments by name: a constant, or `Tensor` where a tensor goes, alone or in a tuple."""

    def __init__(self, layer: nn.Module, index: int, cache_argument: str, form: dict[str, Any]) -> None:
        super().__init__()
        vars(self)["layer"] = layer  # Not a child, whose parameters would be exported.
        self.index = index
        self.cache_argument = cache_argument
        self.form = form

    def forward(self, *tensors: Tensor) -> Tensor:
        given = iter(tensors)
        twin = _rebuilt(self.layer, given)  # type: ignore[arg-type]

        def filled(value: Any) -> Any:
            return tuple(map(filled, value)) if type(value) is tuple else next(given) if value is Tensor else value

        arguments = {name: filled(value) for name, value in self.form.items()}
        cache = _OneStepCache(self.index, list(given))
        out = twin.forward(**arguments, **{self.cache_argument: cache})
        if cache.updates != 1 or not isinstance(out, Tensor):
            raise ValueError("it does not return one tensor, after one update of its cache")
        return out.contiguous()
