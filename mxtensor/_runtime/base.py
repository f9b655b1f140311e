"""What fused modules share: when one may run, how it is attached, and how it is recognized.

A module is recognized by what it computes. Its class's `forward` runs on a copy whose layers are stand-ins, and the
result must equal that of the fused operator's definition. No table of names can then fall behind a model.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mxtensor import _compat
from mxtensor._compat import children_of, hooks_of, parameters_of, pre_hooks_of
from mxtensor._ops import layers
from mxtensor._ops.library import PLAIN_TYPES
from mxtensor._ops.product import kind_code
from mxtensor._tensor import FP8Tensor, MXTensor, NVFP4Tensor

ATTACHMENT = "_mxtensor_fusion"


class Unfused(Exception):
    """This call has to take the module's own code."""


class Fusion:
    """One kind of module as fused operators. It holds settings only: weights are read on every call."""

    description: ClassVar[str]  # Pickles store it.
    checks_itself: ClassVar[bool] = False  # Whether it looks for hooks and edits on its own.

    def __init_subclass__(cls) -> None:
        KINDS[cls.description] = cls

    @staticmethod
    def install(module: nn.Module, attachment: Attachment) -> None:
        """Takes the place that torch keeps for `Module.compile`, which leaves `forward` and the class as they are."""
        vars(module)[_compat.CALL_SLOT] = attachment

    @classmethod
    def recognize(cls, module: nn.Module) -> Fusion | None:
        raise NotImplementedError

    def __call__(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """The module's result. It may raise `Unfused`, before it has any effect."""
        raise NotImplementedError


class Attachment:
    """Keeps a module's fusion true to the module, through edits, copies and pickles.

    It refers to the module weakly, so that deleting a model frees it at once.
    """

    def __init__(self, module: nn.Module, kind: type[Fusion]) -> None:
        self.module = weakref.ref(module)
        self.kind = kind
        self.seen: object = None
        self.found: Fusion | None = None

    def fusion(self, module: nn.Module) -> Fusion | None:
        """What the module is now. Any changed attribute, child or code has it recognized again."""
        state = _state_of(module)
        try:
            unchanged = state == self.seen
        except RuntimeError:  # A tensor was replaced, and has no single truth value.
            unchanged = False
        if not unchanged:
            self.found = self.kind.recognize(module)
            self.seen = state
        return self.found

    def usable(self, module: nn.Module) -> Fusion | None:
        if not may_fuse():
            return None
        if self.found is not None and self.found.checks_itself:
            return self.found
        return self.fusion(module) if is_left_alone(module) else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        assert module is not None, "only its module holds an attachment"
        if (fusion := self.usable(module)) is not None:
            try:
                return fusion(module, *args, **kwargs)
            except Unfused:
                pass
        return _compat.call_module(module, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return attach, (self.module(), self.kind.description)


KINDS: dict[str, type[Fusion]] = {}


def attach(module: nn.Module | None, description: str) -> Attachment | None:
    """Copies and pickles call this too, while `module` is still empty. A kind that we do not know runs unfused."""
    if module is None or description not in KINDS:
        return None
    attachment = Attachment(module, KINDS[description])
    attachment.kind.install(module, attachment)
    return attachment


def _state_of(module: nn.Module) -> list[Any]:
    attributes = vars(module).copy()
    for name in (ATTACHMENT, _compat.CALL_SLOT, "training"):
        attributes.pop(name, None)
    forward = type(module).forward
    namespace, names = _functions_called_by(forward)
    state = [attributes, forward, *map(namespace.get, names)]
    for child in children_of(module).values():
        state += (child,) if child is None or type(child) is nn.Linear else (child, _state_of(child))
    return state


@cache
def _functions_called_by(forward: Any) -> tuple[dict[str, Any], list[str]]:
    """Its module's namespace, and the names there that a library of kernels may point elsewhere."""
    function = inspect.unwrap(forward)
    if not inspect.isfunction(function):
        return {}, []
    return function.__globals__, [
        name for name in function.__code__.co_names if callable(function.__globals__.get(name))
    ]


def may_fuse() -> bool:
    """Whether nothing could tell a fused operator from its parts: no gradient, autocast, mode, tracer or hook."""
    return not (torch.is_grad_enabled() or torch.compiler.is_compiling() or _compat.is_call_intercepted())


def is_left_alone(module: nn.Module) -> bool:
    """Whether it and all below it are in eval mode, and run their classes' code with no hook."""
    if module.training or pre_hooks_of(module) or "forward" in vars(module):
        return False
    if hooks_of(module) and not all(map(_is_idle_recorder, hooks_of(module).values())):
        return False
    for child in children_of(module).values():
        if child is not None and not is_left_alone(child):
            return False
    return True


def _is_idle_recorder(hook: Callable[..., Any]) -> bool:
    """transformers leaves the hooks behind `output_hidden_states` in place, and they act only while it collects."""
    if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
        return False
    collector = hook.__globals__.get("_active_collector")
    return collector is not None and not collector.get()


class Parts:
    """A packed weight as a compiler sees it: plain tensors, which linear layers know how to multiply by."""

    def __init__(self, spec: Any, parts: Iterable[Tensor | None]) -> None:
        self._spec = spec
        self._data, self._scale, self._global_scale, self._input_scale = parts

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and not kwargs:
            x, weight, *bias = args
            return layers.linear(x, weight_arguments(weight, next(iter(bias), None), 1))
        if function is torch.addmm and not kwargs:  # GPT-2's layers.
            bias, x, weight = args
            return layers.linear(x, weight_arguments(weight, bias, 0))
        return NotImplemented


# A subclass may give products a meaning of its own.
PACKED_TYPES = (MXTensor, NVFP4Tensor, FP8Tensor, Parts)


@cache
def _kind(format: str, layout: str, activations: str | None) -> int:
    return kind_code(format, layout, activations, False)


def weight_arguments(weight: Any, bias: Tensor | None, axis: int) -> tuple[Any, ...]:
    """The operators' arguments for a weight whose inputs run along `axis`."""
    if type(weight) not in PACKED_TYPES:
        raise Unfused
    spec = weight._spec
    if spec.axis != axis:
        raise Unfused
    kind = _kind(spec.format, spec.layout, spec.activations)
    bias = None if bias is None else plain(bias)
    return weight._data, weight._scale, weight._global_scale, weight._input_scale, bias, kind


def linear_arguments(layer: Any) -> tuple[Any, ...]:
    parameters = parameters_of(layer)
    return weight_arguments(parameters.get("weight"), parameters.get("bias"), 1)


def plain(tensor: Any) -> Tensor:
    """`tensor`, unless it is of a class with behaviour of its own."""
    if type(tensor) in PLAIN_TYPES and not tensor.is_nested:
        return tensor
    if isinstance(tensor, Tensor) and torch.compiler.is_exporting():  # Only `compile` traces a fusion.
        return tensor
    raise Unfused


def input_of(layer: Any, x: Any) -> Tensor:
    if plain(x).dim() == 0 or x.shape[-1] != layer.in_features:
        raise Unfused
    return x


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
