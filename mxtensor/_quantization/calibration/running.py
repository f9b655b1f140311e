"""Runs a model on calibration batches, and leaves it as it was."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mxtensor import _compat
from mxtensor._model.weights import Weight

_ABSENT = object()


class Enough(BaseException):
    """Ends a forward pass that has shown what was wanted. No model's `except Exception` can swallow it."""


class Call(NamedTuple):
    """The arguments of one forward pass."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def first(self) -> Any:
        return next(iter((*self.args, *self.kwargs.values())), None)

    def with_first(self, value: Any) -> Call:
        if self.args:
            return Call((value, *self.args[1:]), self.kwargs)
        return Call((), {**self.kwargs, next(iter(self.kwargs)): value})

    def run(self, module: nn.Module) -> Any:
        """The module's output, or None if the pass was ended early."""
        # A module may work in place, and every call is repeated.
        call = self.with_first(self.first.clone()) if isinstance(self.first, Tensor) else self
        with suppress(Enough):
            return module(*call.args, **call.kwargs)
        return None

    def token_mask(self) -> Tensor | None:
        """Which tokens are not padding, by sequence and position, if the batch is one of tokens."""
        mask = self.kwargs.get("attention_mask")
        if isinstance(mask, Tensor) and mask.dim() == 2:
            return mask != 0
        ids = self.kwargs.get("input_ids", self.first)
        if isinstance(ids, Tensor) and ids.dim() == 2 and not ids.is_floating_point():
            return torch.ones_like(ids, dtype=torch.bool)
        return None


def checked_batches(calibration: Iterable[Any], model: nn.Module) -> list[Call]:
    """Every batch that holds values, on the model's device."""
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("calibration runs the model, but some of its weights are on the meta device; load them first")
    return calls_of(calibration, next(model.parameters(), torch.empty(0)).device)


def calls_of(calibration: Iterable[Any], device: torch.device | str) -> list[Call]:
    if isinstance(calibration, (str, bytes, Tensor, Mapping)) or not isinstance(calibration, Iterable):
        raise TypeError(
            "calibration is an iterable of batches, each a tensor or a dict of keyword arguments, "
            f"not a {type(calibration).__name__}; put one batch in a list, and tokenize text first"
        )
    calls = []
    for index, batch in enumerate(calibration):
        if not isinstance(batch, (Tensor, Mapping)):
            raise TypeError(
                f"calibration batch {index} is a {type(batch).__name__}; "
                "give the model's input as a tensor, or its keyword arguments as a dict"
            )
        call = Call((batch,), {}) if isinstance(batch, Tensor) else Call((), dict(batch))
        if "use_cache" in call.kwargs:
            call.kwargs["use_cache"] = False
        if any(isinstance(leaf, Tensor) and leaf.numel() for leaf in _compat.tree_leaves(call)):
            calls.append(_compat.tree_map_only(Tensor, lambda tensor: tensor.detach().to(device), call))
    if not calls:
        raise ValueError("the calibration data is empty; give at least one batch with values in it")
    return calls


@contextmanager
def overriding(owner: object, name: str, value: object) -> Iterator[None]:
    before = vars(owner).get(name, _ABSENT)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            del vars(owner)[name]
        else:
            vars(owner)[name] = before


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Makes passes repeatable, and their products visible: no dropout, caches, autocast or fused layers."""
    devices = {parameter.device.type for parameter in model.parameters()}
    with ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(overriding(module, "training", False))
            if getattr(config := getattr(module, "config", None), "use_cache", False):
                stack.enter_context(overriding(config, "use_cache", False))
        for device in filter(torch.amp.is_autocast_available, devices):
            stack.enter_context(torch.autocast(device, enabled=False))
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        yield


@contextmanager
def substituted(replacements: Iterable[tuple[Weight, Tensor]]) -> Iterator[None]:
    """Puts other tensors in the weights' places for a while."""
    with ExitStack() as stack:
        for weight, tensor in replacements:
            for use in weight.uses:
                parameters: dict[str, Any] = _compat.parameters_of(use.module)
                stack.callback(parameters.__setitem__, use.attribute, parameters[use.attribute])
                parameters[use.attribute] = tensor
        yield
