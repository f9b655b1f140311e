"""Weights that train under the scales that they were packed with.

The parameter is a dense master. For the length of a `forward`, its packed form stands in for it, with a derivative of
one. The module's own code therefore runs just as it does in the packed model, whatever it does with the weight.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mxtensor import _compat
from mxtensor._formats import FORMATS
from mxtensor._layouts import CANONICAL
from mxtensor._model.products import names_in
from mxtensor._model.weights import Use, Weight
from mxtensor._ops.held import quantize_held
from mxtensor._tensor import BlockScaledTensor
from mxtensor._tensor.base import Parts, Spec
from mxtensor._tensor.copies import in_preferred_layout
from mxtensor.training._sharded import is_sharded
from mxtensor.training._watching import WATCHERS, is_watched

HELD = "_mxtensor_held_weights"  # The attribute in which a module lists the held weights that its forward reads.
SCALES = ("scale", "global_scale", "input_scale")


class Held(NamedTuple):
    """One place of a weight, and how it is packed. Its scales are buffers there, so that they follow `to`."""

    module: nn.Module
    attribute: str
    format: str
    axis: int
    scale_rule: str
    activations: str | None

    @property
    def master(self) -> Any:
        return getattr(self.module, self.attribute)

    def buffer_name(self, role: str) -> str:
        return f"_mxtensor_{self.attribute}_{role}"

    def scales(self) -> list[Any]:
        """The buffers are bytes, which no cast of the model rounds."""
        stored = [getattr(self.module, self.buffer_name(role), None) for role in SCALES]
        dtypes = FORMATS[self.format].scale.storage, torch.float32, torch.float32
        return [None if part is None else part.view(dtype) for part, dtype in zip(stored, dtypes, strict=True)]

    def packed(self) -> BlockScaledTensor:
        """The master as it now rounds. Its gradient goes to the master."""
        spec = Spec(self.format, self.axis, self.scale_rule, self.activations)
        return _Rounding.apply(self.master, *self.scales(), spec)


def rounded(master: Tensor, scale: Tensor, outer: Tensor | None, inputs: Tensor | None, spec: Spec) -> Any:
    data, grown = quantize_held(master.movedim(spec.axis, -1), scale, outer, spec.format)
    # Copies, since DistributedDataParallel writes to buffers while backward still needs them.
    copies = [None if part is None else part.clone() for part in (outer, inputs)]
    return BlockScaledTensor._wrap(Parts(data, grown, *copies), spec, master.shape, master.dtype)


class _Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, master: Tensor, scale: Tensor, outer: Any, inputs: Any, spec: Spec) -> Tensor:
        packed = rounded(master, scale, outer, inputs, spec)
        return packed if torch.compiler.is_compiling() else in_preferred_layout(packed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None, None, None


def master_of(packed: BlockScaledTensor) -> Tensor | None:
    """Dense values that round to the same ones under the same scales, if there are any."""
    _, *scales = packed._arranged(CANONICAL)._parts
    spec = packed._spec._replace(layout=CANONICAL)
    for dtype in dict.fromkeys((packed.dtype, torch.float32)):  # float16 can lack the range.
        master = packed.dequantize(dtype).detach().contiguous()
        again = rounded(master, *scales, spec)  # type: ignore[call-arg, arg-type]
        if torch.equal(again.dequantize(torch.float32), packed.dequantize(torch.float32)):
            return master
    return None


def hold(model: nn.Module, weight: Weight, master: Tensor, activations: str | None) -> None:
    """Puts a trainable master in the place of a packed weight."""
    packed: Any = weight.tensor
    _, *scales = packed._arranged(CANONICAL)._parts
    stored = [None if part is None else _as_bytes(part) for part in scales]
    weight.replace(master)
    weight.tensor.requires_grad_()
    for use in weight.uses:
        held = Held(use.module, use.attribute, packed.format.name, packed.axis, packed._spec.scale_rule, activations)
        for role, part in zip(SCALES, stored, strict=True):
            use.module.register_buffer(held.buffer_name(role), part, persistent=False)
        for reader in _readers(model, use):
            _install(reader, held)


def _as_bytes(part: Tensor) -> Tensor:
    return part.new_empty(part.shape).copy_(part.detach()).view(torch.uint8)


def held_at(module: nn.Module, attribute: str) -> Held | None:
    """None too for a weight that something else has packed since."""
    for held in vars(module).get(HELD, ()):
        if held.module is module and held.attribute == attribute:
            return None if isinstance(held.master, BlockScaledTensor) else held
    return None


def release(model: nn.Module, places: Callable[[Held], bool] = lambda held: True) -> None:
    """Leaves the masters in these places of `model` as ordinary parameters."""
    for module in model.modules():
        if HELD not in vars(module):
            continue
        for held in filter(places, vars(module)[HELD]):
            for role in SCALES:
                if hasattr(held.module, held.buffer_name(role)):
                    delattr(held.module, held.buffer_name(role))
        vars(module)[HELD] = tuple(held for held in vars(module)[HELD] if not places(held))
        forward = vars(module).get("forward")
        if not vars(module)[HELD] and isinstance(forward, partial) and forward.func is held_forward:
            del module.forward, vars(module)[HELD]
            if forward.args[1] is not None:
                module.forward = forward.args[1]  # type: ignore[method-assign]


def _readers(model: nn.Module, use: Use) -> Iterator[nn.Module]:
    """A weight's own module, and those above it whose code reaches in, as `self.out_proj.weight` does."""
    yield use.module
    *path, attribute = use.name.split(".")
    for depth in range(len(path)):
        words = frozenset(word for word in (*path[depth:], attribute) if not word.isdigit())
        above = model.get_submodule(".".join(path[:depth]))
        is_container = isinstance(use.module, (nn.ParameterList, nn.ParameterDict))
        if _mentions(type(above), words - {attribute} if is_container else words):  # type: ignore[arg-type]
            yield above


@cache
def _mentions(cls: type, words: frozenset[str]) -> bool:
    """Whether a method that may run in a forward pass names them all."""
    members = [member for base in cls.__mro__ if base is not nn.Module for member in vars(base).values()]
    functions = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    running = [each for each in functions if inspect.isfunction(each) and each.__name__ != "__init__"]
    return bool(words) and any(words <= set(names_in(function.__code__)) for function in running)


def _install(module: nn.Module, held: Held) -> None:
    if HELD not in vars(module):
        module.forward = partial(held_forward, module, vars(module).get("forward"))  # type: ignore[method-assign]
    others = [other for other in vars(module).get(HELD, ()) if other[:2] != held[:2]]
    vars(module)[HELD] = (*others, held)


def held_forward(module: nn.Module, previous: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `module.forward`. `previous` is what else had been put there, if anything."""
    forward = partial(type(module).forward, module) if previous is None else previous
    due = [held for held in getattr(module, HELD) if _is_due(held, module)]
    if torch.compiler.is_compiling():
        return _compat.compile_with_mode(_with_packed, due, forward, args, kwargs)
    if is_watched():
        for watcher in WATCHERS:
            forward = partial(watcher.run_held, {held: held.master for held in due}, forward)
    return _with_packed(due, forward, args, kwargs)


def _is_due(held: Held, module: nn.Module) -> bool:
    """A module above may have packed it already, or released it."""
    if hasattr(held.module, "parametrizations") and held.attribute in held.module.parametrizations:  # type: ignore[operator]
        raise RuntimeError(
            f"an adapter or a parametrization has replaced {type(held.module).__name__}.{held.attribute}, which trains "
            "under its packed scales; call mxtensor.training.pack before adding it"
        )
    master = held.master
    if isinstance(master, BlockScaledTensor) or not hasattr(held.module, held.buffer_name("scale")):
        return False
    if is_sharded(master) and held.module is module:
        raise TypeError(
            f"{type(module).__name__}.{held.attribute} trains under the scales of the whole weight, so it cannot "
            "stay sharded in the forward pass; use FSDP2, or start quantization-aware training from the dense model"
        )
    return not is_sharded(master)


def _with_packed(due: list[Held], forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    swaps = [(held, held.master, held.packed()) for held in due]
    for held, _, packed in swaps:
        _compat.put_parameter(held.module, held.attribute, packed)
    try:
        return forward(*args, **kwargs)
    finally:
        for held, master, packed in swaps:
            if held.master is packed:  # FSDP2 may have put its shard there.
                _compat.put_parameter(held.module, held.attribute, master)
