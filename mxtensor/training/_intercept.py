"""Takes over the products that a module's own `forward` makes with its weights."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mxtensor import _compat
from mxtensor._model.products import Followed, Product, product_of, transposed
from mxtensor.training._products import autocast
from mxtensor.training._sharded import is_sharded
from mxtensor.training._target import Target, is_dense

TARGETS = "_mxtensor_training_targets"  # The attribute in which a converted module lists its weights.


class Interceptor(TorchFunctionMode):
    """Runs each product that holds a converted weight, or a view or a cast of one, by that weight's recipe."""

    def __init__(self, module: nn.Module, targets: list[Target]) -> None:
        super().__init__()
        weights = [(getattr(module, target.attribute), target) for target in targets]
        if not torch.compiler.is_compiling():  # A DTensor's to_local() is a view of its inner tensor.
            weights += [(_compat.local_tensor(each), target) for each, target in weights if is_sharded(each)]
        self.followed = Followed(weights)
        self.reached: list[str] = []  # Weights that met a product.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if (product := product_of(name, args, kwargs)) is not None:
            for operand, is_left in product.sides():
                target = self.followed.owner(operand)
                if target is not None and (out := _quantized(product, target, is_left)) is not None:
                    self.reached.append(target.attribute)
                    return out if product.out_dtype is None else out.to(product.out_dtype)
        result = func(*args, **kwargs)
        self.followed.follow(name, args, result)
        return result


def _quantized(product: Product, target: Target, weight_is_left: bool) -> Tensor | None:
    """None for a product that is left to torch."""
    inputs, weight = product.oriented(weight_is_left)
    addend = product.addend
    if product.is_grouped:
        if addend is not None:  # torch refuses it.
            return None
        out = target.grouped_mm(inputs, transposed(weight), product.offsets)
    elif weight.dim() == 2:
        if (
            addend is not None
            and addend.shape == weight.shape[:1]
            and not weight_is_left
            and product.beta == product.alpha == 1
        ):
            return target.linear(inputs, weight, addend)
        out = target.linear(inputs, weight)
    elif inputs.dim() == weight.dim() == 3 and inputs.shape[0] == weight.shape[0]:
        out = target.grouped_mm(autocast(inputs), transposed(weight))
    else:
        return None
    if weight_is_left and out.dim() > 1:
        out = transposed(out).contiguous()
    if addend is None:
        return out
    return out * product.alpha if product.beta == 0 else (out * product.alpha + addend * product.beta).to(out.dtype)


def converted_forward(module: nn.Module, previous: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `module.forward`. `previous` is what else had been put there, if anything."""
    # A weight that mxtensor.convert has packed since multiplies by itself.
    targets = [target for target in getattr(module, TARGETS) if is_dense(module, target.attribute)]
    forward = partial(type(module).forward, module) if previous is None else previous
    if not targets:
        return forward(*args, **kwargs)
    if previous is None and type(module).forward is nn.Linear.forward and len(args) == 1:
        return targets[0].linear(args[0], module.weight, module.bias)  # type: ignore[arg-type]
    if not torch.compiler.is_compiling():
        return _intercepted(module, targets, forward, args, kwargs)
    return _compat.compile_with_mode(_intercepted, module, targets, forward, args, kwargs)


def _intercepted(module: nn.Module, targets: list[Target], forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    mode = Interceptor(module, targets)
    with mode:
        out = forward(*args, **kwargs)
    for target in targets:
        if target.attribute not in mode.reached:
            _warn_of_missed(type(module).__name__, target.attribute)
    return out


@_compat.constant_when_compiled
def _warn_of_missed(layer: str, attribute: str) -> None:
    warnings.warn(
        f"in this call {layer}.{attribute} reached no linear, matmul, bmm or grouped_mm as a view or a cast of "
        "itself, so it trains unquantized; exclude it, or call mxtensor.training.linear or grouped_mm there",
        stacklevel=2,
    )
