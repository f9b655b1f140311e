"""Decides which weights a conversion takes, from `include`, `exclude` and the defaults."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

from mxtensor._formats import FLOAT_DTYPES, Format
from mxtensor._model.exemptions import Part
from mxtensor._model.fused import fused_sets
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
        return self.singles_out(weight) or any(
            fnmatchcase(name, p) for p in specific for use in weight.uses for name in (use.name, use.layer)
        )

    def singles_out(self, weight: Weight) -> bool:
        return any(self._accepts(use) or any(_singles_out(p, use) for p in self.patterns) for use in weight.uses)


def _singles_out(pattern: str, use: Use) -> bool:
    """Whether a pattern matches a weight's part of the model, and would not match just any layer beside that."""
    neighbour = f"{use.scope.rpartition('.')[0]}.\0.weight".removeprefix(".")
    return matches(pattern, use.name) and not matches(pattern, neighbour)


def skip_reasons(
    weights: Sequence[Weight], include: Filter, exclude: Filter, format: Formats | None = None
) -> dict[str, str]:
    """Why each weight that stays as it is does so, by name."""
    included, excluded = Matcher("include", include, weights), Matcher("exclude", exclude, weights)
    formats = formats_by_weight("format", format, weights)
    defaults = {weight.name: _default_reason(weight, formats.get(weight.name)) for weight in weights}
    defaults |= _beside_float32(weights, defaults)
    own_patterns = _own_patterns(format, [weight for weight in weights if defaults[weight.name] is None])
    reasons = {}
    for weight in weights:
        default = defaults[weight.name]
        is_waived = default is None or _is_asked_for(weight, included, own_patterns)
        if reason := _skip_reason(weight, included, excluded, None if is_waived else default):
            reasons[weight.name] = reason
    return reasons


def _default_reason(weight: Weight, format: Format | None) -> str | None:
    """Why a weight stays dense unless it is asked for."""
    parts = [use.exemption.part.value for use in weight.uses if use.exemption]
    if weight.role not in (Role.LINEAR, Role.EXPERTS) and not _is_adapter(weight):
        return weight.role.value
    if parts:
        return parts[0]
    inputs = weight.tensor.shape[weight.axis]
    if format and inputs < format.padding and weight.uses[0].in_transformers_model:
        return f"its {inputs} inputs are fewer than a block of {format.block}"
    return None


def _beside_float32(weights: Sequence[Weight], defaults: Mapping[str, str | None]) -> dict[str, str]:
    """Servers refuse a fused set that is packed only in part."""
    kept = {weight.name for weight in weights if defaults[weight.name] == Part.FLOAT32.value}
    return {
        name: "servers fuse it with a layer that the model keeps in float32"
        for members in fused_sets(defaults if kept else ())
        if kept.intersection(members)
        for name in members
        if defaults[name] is None
    }


def _is_adapter(weight: Weight) -> bool:
    return any(use.exemption and use.exemption.part is Part.ADAPTER for use in weight.uses)


def _own_patterns(format: Formats | None, usual: Sequence[Weight]) -> list[str]:
    """The patterns that would do nothing, unless they were meant for weights that stay dense by default."""
    patterns = format if isinstance(format, Mapping) else ()
    return [p for p in patterns if not any(matches(p, use.name) for weight in usual for use in weight.uses)]


def _is_asked_for(weight: Weight, included: Matcher, own_patterns: Sequence[str]) -> bool:
    if any(_singles_out(pattern, use) for pattern in own_patterns for use in weight.uses):
        return True
    if _is_adapter(weight):  # It lies under the layer that it adapts, so whatever names that layer covers it too.
        return included.singles_out(weight)
    return included.names(weight) if weight.role in (Role.ROUTER, Role.UNKNOWN) else included.given


def _skip_reason(weight: Weight, included: Matcher, excluded: Matcher, default: str | None) -> str | None:
    tensor = weight.tensor
    if isinstance(tensor, BlockScaledTensor):
        return f"already packed as {tensor.format}"
    if excluded.covers(weight):
        return "matched by exclude"
    if included.given and not included.covers(weight):
        return "not matched by include"
    if weight.role is Role.UNSUPPORTED:
        return f"{type(weight.uses[0].module).__name__} has no packed kernel"
    if default is not None:
        tie = f", tied to {weight.uses[-1].name}" if len(weight.uses) > 1 else ""
        return f"{default}{tie}; name it in include to convert it"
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
