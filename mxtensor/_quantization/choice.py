"""Decides which weights a conversion takes, from `include`, `exclude` and the defaults."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

from mxtensor._formats import FLOAT_DTYPES, Format
from mxtensor._model.weights import Role, Use, Weight
from mxtensor._tensor import BlockScaledTensor

Filter = str | Iterable[str] | Callable[..., bool] | None
Formats = str | Format | Mapping[str, str | Format | None]


def matches(pattern: str, name: str) -> bool:
    """Whether a glob matches a qualified name, or the name of a module above it."""
    parts = name.split(".")
    return any(fnmatchcase(".".join(parts[:end]), pattern) for end in range(len(parts), 0, -1))


def check_patterns(role: str, patterns: Iterable[str], weights: Sequence[Weight]) -> None:
    names = [use.name for weight in weights for use in weight.uses]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{role} takes glob patterns or a predicate, not {pattern!r}")
        if not any(matches(pattern, name) for name in names):
            near = [name for name in names if pattern.strip("*.") in name] or get_close_matches(pattern, names, 1, 0)
            example = f", such as {near[0]!r}" if near else ""
            raise ValueError(f"the {role} pattern {pattern!r} matches no weight; patterns cover whole names{example}")


class Matcher:
    """Glob patterns, or a predicate of a layer's name, or of its name and module."""

    def __init__(self, role: str, given: Filter, weights: Sequence[Weight]) -> None:
        self.given = given is not None
        self.predicate = given if callable(given) else None
        self.patterns = [] if given is None or callable(given) else [given] if isinstance(given, str) else list(given)
        check_patterns(role, self.patterns, weights)

    def _accepts(self, use: Use) -> bool:
        if self.predicate is None:
            return False
        parameters = inspect.signature(self.predicate).parameters.values()
        wants_module = sum(parameter.default is parameter.empty for parameter in parameters) > 1
        return bool(self.predicate(use.layer, use.module) if wants_module else self.predicate(use.layer))

    def covers(self, weight: Weight) -> bool:
        return any(self._accepts(use) or any(matches(p, use.name) for p in self.patterns) for use in weight.uses)

    def names(self, weight: Weight) -> bool:
        """Whether it picks out this very layer, rather than everything under some module."""
        specific = [pattern for pattern in self.patterns if pattern.rpartition(".")[2].strip("*")]
        return any(
            self._accepts(use) or any(fnmatchcase(name, p) for p in specific for name in (use.name, use.layer))
            for use in weight.uses
        )


def skip_reasons(weights: Sequence[Weight], include: Filter, exclude: Filter) -> dict[str, str]:
    """Why each weight that stays as it is does so, by name."""
    included, excluded = Matcher("include", include, weights), Matcher("exclude", exclude, weights)
    reasons = {weight.name: _skip_reason(weight, included, excluded) for weight in weights}
    return {name: reason for name, reason in reasons.items() if reason is not None}


def _skip_reason(weight: Weight, included: Matcher, excluded: Matcher) -> str | None:
    tensor, role = weight.tensor, weight.role
    if isinstance(tensor, BlockScaledTensor):
        return f"already packed as {tensor.format}"
    if excluded.covers(weight):
        return "matched by exclude"
    if included.given and not included.covers(weight):
        return "not matched by include"
    if role is Role.UNSUPPORTED:
        return f"{type(weight.uses[0].module).__name__} has no packed kernel"
    if (role in (Role.HEAD, Role.EMBEDDING) and not included.given) or (
        role in (Role.ROUTER, Role.UNKNOWN) and not included.names(weight)
    ):
        tie = f", tied to {weight.uses[-1].name}" if len(weight.uses) > 1 else ""
        return f"{role.value}{tie}; name it in include to convert it"
    if len({use.axis for use in weight.uses}) > 1:
        return "tied between layers that read it along different axes"
    if tensor.dtype not in FLOAT_DTYPES:
        return f"its dtype is {tensor.dtype}, not float32, bfloat16 or float16"
    if hasattr(tensor, "__tensor_flatten__"):
        return f"it is a {type(tensor).__name__}; convert before sharding or wrapping"
    return None


def formats_by_weight(role: str, given: Formats | None, weights: Sequence[Weight]) -> dict[str, Format]:
    """One format for every weight, or from a mapping that of the first pattern to match. It omits those with none."""
    if not isinstance(given, Mapping):
        return {} if given is None else dict.fromkeys((weight.name for weight in weights), Format.named(given))
    formats = {pattern: None if name is None else Format.named(name) for pattern, name in given.items()}
    check_patterns(role, formats, weights)
    return {
        weight.name: format
        for weight in weights
        for use in reversed(weight.uses)  # Of tied names, the first decides.
        if (format := next((f for pattern, f in formats.items() if matches(pattern, use.name)), None))
    }
