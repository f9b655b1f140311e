"""Takes over the products that a module's own `forward` makes with its weights."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mxtensor._compat import constant_when_compiled
from mxtensor._tensor import BlockScaledTensor
from mxtensor.training._products import autocast, grouped_among, linear_among
from mxtensor.training._recipe import Recipe
from mxtensor.training._sharded import is_sharded

TARGETS = "_mxtensor_training_targets"  # The attribute in which a converted module lists its weights.


def _is_dense(module: nn.Module, attribute: str) -> bool:
    return not isinstance(getattr(module, attribute), BlockScaledTensor)


class Target(NamedTuple):
    """A converted weight. It is looked up at each call, since sharding replaces parameters."""

    attribute: str
    recipe: Recipe
    peers: tuple[tuple[nn.Module, str], ...] = ()  # The weights that share its NVFP4 global scale.

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear_among(x, weight, bias, self.recipe, self._peers_like(weight))

    def grouped_mm(self, a: Tensor, b: Tensor, offs: Tensor | None = None) -> Tensor:
        return grouped_among(a, b, offs, self.recipe, self._peers_like(b if b.dim() == 3 else a))

    def _peers_like(self, weight: Tensor) -> list[Tensor]:
        """Of a part of a stack, it cannot be told which of the peers' matrices go with it."""
        peers = [getattr(module, name) for module, name in self.peers if _is_dense(module, name)]
        return [peer for peer in peers if peer.shape[:-2] == weight.shape[:-2]]


# What a forward pass may do to a weight on its way to a product.
VIEWS = frozenset(
    "__get__ __getitem__ bfloat16 chunk clone contiguous flatten float half index_select movedim mT narrow permute "
    "reshape select split squeeze swapaxes t T to transpose type_as unbind unflatten unsqueeze view view_as".split()
)


@constant_when_compiled
def _show_grouped_mm_to_modes() -> None:
    """torch.compile offers a mode only the functions on its list, which lacks this one. Eager mode offers it."""
    from torch._dynamo.variables.torch import get_overridable_functions

    get_overridable_functions().add(torch._grouped_mm)


class Interceptor(TorchFunctionMode):
    """Follows weights through views and casts. Each handler returns None for a product that holds none."""

    def __init__(self, module: nn.Module, targets: list[Target]) -> None:
        super().__init__()
        self.followed = [(getattr(module, target.attribute), target) for target in targets]
        self.reached: list[str] = []  # Weights that met a product.
        if not torch.compiler.is_compiling():  # A DTensor's to_local() is a view of its inner tensor.
            self.followed += [(each._local_tensor, target) for each, target in self.followed if is_sharded(each)]

    def target_of(self, operand: object) -> Target | None:
        if isinstance(operand, Tensor):
            for tensor, target in self.followed:
                if tensor is operand:
                    return target
        return None

    def take(self, operand: object) -> Target | None:
        target = self.target_of(operand)
        if target is not None:
            self.reached.append(target.attribute)
        return target

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # By name, since eager mode and torch.compile present different objects for one call.
        name = getattr(func, "__name__", "")
        if name in HANDLERS and "out" not in kwargs:
            result = HANDLERS[name](self, *args, **kwargs)
            if result is not None:
                return result
        result = func(*args, **kwargs)
        if name in VIEWS and args and (target := self.target_of(args[0])) is not None:
            for view in result if isinstance(result, (tuple, list)) else (result,):
                if isinstance(view, Tensor):
                    self.followed.append((view, target))
        return result


def _linear(mode: Interceptor, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    target = mode.take(weight) if weight.dim() == 2 else None
    return None if target is None else target.linear(input, weight, bias)


def _batched(mode: Interceptor, a: Tensor, b: Tensor, autocasts: bool) -> Tensor | None:
    def tokens(x: Tensor) -> Tensor:
        return autocast(x) if autocasts else x

    if (target := mode.take(b)) is not None:
        return target.grouped_mm(tokens(a), b)
    if (target := mode.take(a)) is not None:
        return target.grouped_mm(tokens(b).transpose(1, 2), a.transpose(1, 2)).transpose(1, 2).contiguous()
    return None


def _matmul(mode: Interceptor, input: Tensor, other: Any = None, *, mat2: Any = None) -> Tensor | None:
    other = mat2 if other is None else other
    if other.dim() == 2 and (target := mode.take(other)) is not None:
        return target.linear(input, other.t())
    if input.dim() == 2 and (target := mode.take(input)) is not None:
        if other.dim() == 1:
            return target.linear(other, input)
        return target.linear(other.transpose(-2, -1), input).transpose(-2, -1).contiguous()
    if input.dim() == other.dim() == 3 and input.shape[0] == other.shape[0]:
        return _batched(mode, input, other, autocasts=True)
    return None


def _addmm(mode: Interceptor, input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if mat2.dim() == 2 and input.shape == mat2.shape[1:] and beta == alpha == 1:
        if (target := mode.take(mat2)) is not None:
            return target.linear(mat1, mat2.t(), input)
    out = _matmul(mode, mat1, mat2)
    if out is None:
        return None
    return out * alpha if beta == 0 else (out * alpha + input * beta).to(out.dtype)


def _baddbmm(mode: Interceptor, input: Tensor, batch1: Tensor, batch2: Tensor, **factors: Any) -> Tensor | None:
    return _addmm(mode, input, batch1, batch2, **factors)


def _grouped_mm(
    mode: Interceptor, a: Tensor, b: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Tensor | None:
    if bias is not None:  # torch refuses it.
        return None
    if a.dim() == b.dim() == 3 and offs is None:
        out = _batched(mode, a, b, autocasts=False)
    else:
        target = mode.take(b) or mode.take(a)
        out = None if target is None else target.grouped_mm(a, b, offs)
    return out if out is None or out_dtype is None else out.to(out_dtype)


def _functional_grouped_mm(mode: Interceptor, mat_a: Tensor, mat_b: Tensor, **options: Any) -> Tensor | None:
    return _grouped_mm(mode, mat_a, mat_b, **options)


HANDLERS: dict[str, Callable[..., Tensor | None]] = {
    **dict.fromkeys(("matmul", "__matmul__", "mm", "bmm"), _matmul),
    "linear": _linear,
    "addmm": _addmm,
    "baddbmm": _baddbmm,
    "grouped_mm": _functional_grouped_mm,
    "_grouped_mm": _grouped_mm,
    "grouped_mm_fallback": _grouped_mm,  # What transformers calls when it compiles a model that is not bfloat16.
}


def converted_forward(module: nn.Module, previous: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `module.forward`. `previous` is what else had been put there, if anything."""
    # A weight that mxtensor.convert has packed since multiplies by itself.
    targets = [target for target in getattr(module, TARGETS) if _is_dense(module, target.attribute)]
    forward = partial(type(module).forward, module) if previous is None else previous
    if not targets:
        return forward(*args, **kwargs)
    if previous is None and type(module).forward is nn.Linear.forward and len(args) == 1:
        return targets[0].linear(args[0], module.weight, module.bias)  # type: ignore[arg-type]
    if not torch.compiler.is_compiling():
        return _intercepted(module, targets, forward, args, kwargs)
    # Inside a checkpoint, the compiler takes entering a mode for a side effect, though leaving it undoes that.
    from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as allowing_modes

    _show_grouped_mm_to_modes()
    return allowing_modes(_intercepted, module, targets, forward, args, kwargs)


def _intercepted(module: nn.Module, targets: list[Target], forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    mode = Interceptor(module, targets)
    with mode:
        out = forward(*args, **kwargs)
    for target in targets:
        if target.attribute not in mode.reached:
            _warn_of_missed(type(module).__name__, target.attribute)
    return out


@constant_when_compiled
def _warn_of_missed(layer: str, attribute: str) -> None:
    warnings.warn(
        f"in this call {layer}.{attribute} reached no linear, matmul, bmm or grouped_mm as a view or a cast of "
        "itself, so it trains unquantized; exclude it, or call mxtensor.training.linear or grouped_mm there",
        stacklevel=2,
    )
