"""What fused modules share: how one is attached, and when it may run."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

import torch
from torch import nn

from mxtensor import _compat
from mxtensor._compat import children_of, hooks_of, pre_hooks_of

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
    namespace = function.__globals__
    return namespace, [name for name in function.__code__.co_names if callable(namespace.get(name))]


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
