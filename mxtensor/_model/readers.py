"""Finds the modules whose code reaches into another for its weight, as `torch.cat([self.gate.weight, ...])` does."""

import dis
import inspect
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from mxtensor._model.weights import Use

CONTAINERS = (nn.Module, nn.ModuleDict, nn.ModuleList, nn.ParameterDict, nn.ParameterList)
METADATA = {"device", "dim", "dtype", "is_cuda", "ndim", "numel", "requires_grad", "shape", "size"}


def has_forward(module: nn.Module) -> bool:
    return "forward" in vars(module) or all(type(module).forward is not each.forward for each in CONTAINERS)


class Readers:
    """It errs towards naming too many, since a module that is watched needlessly only runs slower."""

    def __init__(self, model: nn.Module) -> None:
        self._by_path = dict(model.named_modules(remove_duplicate=False))
        self._names: dict[nn.Module, set[str]] = {}

    def of(self, use: Use) -> Iterator[tuple[nn.Module, str]]:
        """Each module above the weight's own that may read it, with the path from there down to that one."""
        *path, attribute = use.name.split(".")
        named = [word for word in path if not word.isdigit()]
        if isinstance(use.module, (nn.ParameterList, nn.ParameterDict)) and named:
            attribute = named[-1]
        is_nearest = True
        for depth in reversed(range(len(path))):
            above = self._by_path[".".join(path[:depth])]
            if not has_forward(above) or type(above).forward is nn.Sequential.forward:
                continue
            if above not in self._names:
                self._names[above] = _names_in_forward((above, *type(above).__mro__))
            # Its own children, a module can reach without naming them.
            if self._names[above].issuperset([attribute] if is_nearest else [attribute, *named[-1:]]):
                yield above, ".".join(path[depth:])
            is_nearest = False


def names_weight_of(holder: type, child: str) -> bool:
    """Whether a class's `forward` spells out `child.weight`. Unlike `Readers`, it errs towards no."""
    return f"{child}.weight" in _names_in_forward(holder.__mro__)


def _names_in_forward(owners: Sequence[object]) -> set[str]:
    """The words in `forward`, and in the methods and functions that it leads to. `owners` hold the methods."""
    names: set[str] = set()
    seen = set()
    pending = list(_members(owners, "forward"))
    while pending:
        function = _function_of(pending.pop())
        if function is None or function in seen:
            continue
        seen.add(function)
        words = _words(function.__code__)
        pending += [member for word in words - names for member in _members(owners, word)]
        pending += [function.__globals__.get(word) for word in words]
        names |= words
    return names


def _members(owners: Sequence[object], name: str) -> list[Any]:
    return [vars(owner)[name] for owner in owners if name in vars(owner)]


def _function_of(member: Any) -> FunctionType | None:
    """None for what is no function, and for torch's own, which name weights only as their arguments."""
    if isinstance(member, partial):
        return _function_of(member.func)
    if isinstance(member, property):
        return _function_of(member.fget)
    if isinstance(member, (staticmethod, classmethod)) or inspect.ismethod(member):
        return _function_of(member.__func__)
    if not isinstance(member, FunctionType):
        return None
    function = inspect.unwrap(member)
    is_foreign = isinstance(function, FunctionType) and not str(function.__module__).startswith(("torch.", "mxtensor."))
    return function if is_foreign else None


@lru_cache(maxsize=4096)
def _words(code: CodeType) -> frozenset[str]:
    """Its names and strings, alone and in dotted pairs, less those of which it asks only something like the dtype."""
    values = [each.argval for each in dis.get_instructions(code) if each.opcode not in dis.haslocal]
    words: set[str] = set()
    for previous, value, following in zip([None, *values], values, [*values[1:], None], strict=False):
        if isinstance(value, CodeType):
            words |= _words(value)
        elif isinstance(value, str) and not (isinstance(following, str) and following in METADATA):
            words |= {value, f"{previous}.{value}"} if isinstance(previous, str) else {value}
    return frozenset(words)
