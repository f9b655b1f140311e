"""`monitor`: finds whose product each one is, and keeps its measuring out of the run's sight."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mxtensor import _compat
from mxtensor._layouts import Packed
from mxtensor._model.products import Followed, product_of
from mxtensor._model.weights import find_weights
from mxtensor._ops.product import static_scale
from mxtensor._tensor import BlockScaledTensor
from mxtensor.training._held import Held, held_at
from mxtensor.training._measures import Pair, forward_casts, gradient_casts, in_groups, served_input, sums_of
from mxtensor.training._readings import Readings
from mxtensor.training._served import target_at
from mxtensor.training._watching import WATCHERS, Seen


def monitor(model: nn.Module) -> AbstractContextManager[Readings]:
    """A context that measures what rounding does to each layer's input, weight and output gradient.

    It changes no result. Code under `torch.compile` is not measured, and a checkpoint's second pass is not counted.

    Args:
        model: One that `convert` has changed, or that passes its parameters to `linear` or `grouped_mm`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"monitor takes an nn.Module, not {type(model).__name__}; hold the weights in one")
    return _monitoring(_compat.uncompiled(model))


@contextmanager
def _monitoring(model: nn.Module) -> Iterator[Readings]:
    watcher = _Watcher(model)
    WATCHERS.append(watcher)
    try:
        yield watcher.readings
    finally:
        WATCHERS.remove(watcher)
    if not watcher.readings._tallies:
        warnings.warn(
            "the monitor saw no quantized product of this model; convert it with mxtensor.training.convert, and if it "
            "is compiled, run the monitored steps under torch.compiler.set_stance('force_eager')",
            stacklevel=3,
        )


@contextmanager
def _unnoticed(device: torch.device) -> Iterator[None]:
    """No mode sees what runs inside, and the seeds that it draws are drawn again by the next cast."""
    is_cpu = device.type == "cpu"
    generators = torch.random.fork_rng([] if is_cpu else [device], device_type="cuda" if is_cpu else device.type)
    with torch.no_grad(), _compat.without_modes(), generators:
        yield


class _Watcher:
    def __init__(self, model: nn.Module) -> None:
        weights = find_weights(model)
        self.names = {(use.module, use.attribute): weight.name for weight in weights for use in weight.uses}
        converted = [name for place, name in self.names.items() if target_at(*place) or held_at(*place)]
        self.readings = Readings([weight.name for weight in weights], list(dict.fromkeys(converted)))
        self.gathered: set[str] = set()  # The weights whose shards are measured instead.
        # After a graph break, the compiler would take these up as functions of their own.
        self.see = torch.compiler.disable(self._see)
        self.run_held = torch.compiler.disable(self._run_held, recursive=False)
        self.measure = torch.compiler.disable(self._measure)

    def _measure(self, name: str, like: Tensor, casts: Callable[[], Mapping[str, list[Pair]]]) -> None:
        if self not in WATCHERS or like.is_meta:
            return
        with _unnoticed(like.device):
            for operand, pairs in casts().items():
                if pairs:
                    sums = torch.stack([sums_of(*pair) for pair in pairs]).sum(0)
                    self.readings._add(name, operand, pairs[0][1].format.name, sums)

    def _see(self, seen: Seen) -> None:
        with _compat.without_modes():
            name = self._name_of(seen)
        if name is None:
            return
        tracking = seen.out.requires_grad
        wanted = tracking and seen.x.requires_grad, tracking and seen.weight.requires_grad
        if not _compat.is_in_backward():  # There it is a checkpoint's second pass.
            self._measure(name, seen.out, partial(self._forward_casts, name, seen, wanted))
        if tracking and not seen.recipe.quantization_aware:
            recipe = seen.recipe
            offsets = seen.offsets  # The hook must not keep the operands alive.

            def on_gradient(grad: Tensor | None) -> None:
                if grad is not None:
                    self.measure(name, grad, lambda: {"gradient": gradient_casts(grad, recipe, offsets, wanted)})

            if seen.listeners is None:
                seen.out.register_hook(on_gradient)
            else:
                seen.listeners.append(on_gradient)

    def _forward_casts(self, name: str, seen: Seen, wanted: tuple[bool, bool]) -> Mapping[str, list[Pair]]:
        casts = forward_casts(seen, wanted)
        return casts | {"weight": []} if name in self.gathered else casts

    def see_gathered(self, module: nn.Module, attribute: str, shard: Tensor, packed: Packed) -> None:
        name = self.names.get((module, attribute))
        if name is not None and not _compat.is_in_backward():
            self.gathered.add(name)
            self.measure(name, shard, lambda: {"weight": [(shard, packed)]})

    def _name_of(self, seen: Seen) -> str | None:
        """None for another model's weight."""
        for place, name in self.names.items() if seen.owner is not None else ():
            if target_at(*place) is seen.owner:
                return name
        source = _parameter_behind(seen.weight)
        for (module, attribute), name in self.names.items():
            weight = _compat.parameters_of(module).get(attribute)
            if weight is source or (weight is not None and _shares_memory(_compat.local_tensor(weight), seen.weight)):
                return name
        return None

    def _run_held(self, masters: dict[Held, Tensor], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs a forward pass in which packed weights stand in for `masters`."""
        if _compat.is_in_backward():
            return forward(*args, **kwargs)
        followed = []
        for held, master in masters.items():
            if (name := self.names.get((held.module, held.attribute))) is not None:
                self.measure(name, master, partial(_held_cast, master, held.master))
                followed += [(held.master, name)] if held.activations else []
        if not followed:
            return forward(*args, **kwargs)
        with _InputsOfPacked(self, Followed(followed)):
            return forward(*args, **kwargs)


def _parameter_behind(weight: Tensor) -> Tensor:
    """Where the gradient of a view or a cast goes."""
    node: Any = weight.grad_fn
    while node is not None and len(node.next_functions) == 1:
        node = node.next_functions[0][0]
    return getattr(node, "variable", weight)


def _shares_memory(parameter: Tensor, weight: Tensor) -> bool:
    """Parameters may be parts of one flat buffer."""
    if isinstance(parameter, BlockScaledTensor) or not _compat.is_alias_of(parameter, weight):
        return False
    return 0 <= weight.data_ptr() - parameter.data_ptr() < parameter.nbytes


def _held_cast(master: Tensor, packed: BlockScaledTensor) -> dict[str, list[Pair]]:
    return {"weight": [(master.detach().movedim(packed.axis, -1), packed._packed)]}


class _InputsOfPacked(TorchFunctionMode):
    """Measures the inputs that packed weights quantize, and passes every call on."""

    def __init__(self, watcher: _Watcher, followed: Followed) -> None:
        super().__init__()
        self.watcher = watcher
        self.followed = followed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        called = getattr(func, "__name__", "")
        self.followed.follow(called, args, result)
        product = product_of(called, args, kwargs)
        for operand, is_left in product.sides() if product else ():
            if (name := self.followed.owner(operand)) is not None:
                oriented = partial(product.oriented, is_left)  # type: ignore[union-attr]
                self.watcher.measure(name, result, partial(_input_cast, oriented, product.offsets, result.dtype))  # type: ignore[union-attr]
        return result


def _input_cast(oriented: Callable[[], Any], offsets: Tensor | None, dtype: torch.dtype) -> dict[str, list[Pair]]:
    x, weight = oriented()
    if not isinstance(weight, BlockScaledTensor) or weight.activations is None or weight.axis != weight.dim() - 1:
        return {}
    if offsets is None and weight.dim() == 3:
        x = x.expand(*x.shape[:-3], len(weight), *x.shape[-2:]).movedim(-3, 0).flatten(1, -2)
        offsets = torch.arange(1, len(weight) + 1, dtype=torch.int32, device=x.device) * x.shape[1]
    rows = in_groups(x.detach().to(dtype).reshape(-1, x.shape[-1]), offsets)
    static = None if weight._input_scale is None else static_scale(weight._input_scale, len(rows), offsets)
    return {"input": [served_input(rows, weight.activations, static)]}
