"""Recognizing a module by what it computes.

Its class's `forward` runs on a copy whose layers are stand-ins, and the result must equal that of the fused operator's
definition. No table of names can then fall behind a model.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from mxtensor import _compat
from mxtensor._compat import children_of, parameters_of


class StandIn(nn.Module):
    """Takes a layer's place: it notes its inputs, and gives a result that was fixed beforehand."""

    def __init__(self, result: Tensor) -> None:
        super().__init__()
        self.result = result
        self.inputs: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        self.inputs.append(x.clone())
        return self.result.clone()

    def got(self, expected: Tensor) -> bool:
        return len(self.inputs) == 1 and agree(self.inputs[0], expected)


class Noise:
    """Values to probe with, which leave torch's own generator alone."""

    def __init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu").double()

    def wide(self, *shape: int) -> Tensor:
        """Magnitudes up to millions, which find any clamp."""
        return self.normal(*shape) * (4 * self.normal(*shape)).exp()


def agree(found: object, expected: Tensor) -> bool:
    alike = isinstance(found, Tensor) and (found.shape, found.dtype) == (expected.shape, expected.dtype)
    return alike and torch.allclose(found, expected, rtol=1e-6, atol=1e-9 * (1 + float(expected.abs().median())))  # type: ignore[arg-type]


def twin_of(module: nn.Module, **children: nn.Module) -> nn.Module:
    """A copy in eval mode, with these children replaced."""
    others = {name: None if child is None else twin_of(child) for name, child in children_of(module).items()}
    attributes = {name: value for name, value in vars(module).items() if name != "forward"} | {"training": False}
    return _compat.module_like(module, attributes, dict(parameters_of(module)), {}, others | children)


def attempt(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The result of a probe, or None from a module that wanted something else."""
    try:
        with torch.no_grad():
            return function(*args, **kwargs)
    except Exception:
        return None


def has_state(module: nn.Module, besides: Iterable[str]) -> bool:
    """Whether it has parameters or buffers outside the children of these names."""
    known = tuple(f"{name}." for name in besides)
    return any(not name.startswith(known) for name, _ in (*module.named_parameters(), *module.named_buffers()))
