"""What each weight of a model is to become. Every way to pack a model starts here, and reads no values to do so."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn

from mxtensor._formats import Format
from mxtensor._model.weights import Role, Weight, find_weights
from mxtensor._quantization.choice import Filter, Formats, formats_by_weight, skip_reasons
from mxtensor._tensor import BlockScaledTensor

METHODS = ("rtn", "search", "gptq")


class Request(NamedTuple):
    """The choices that `mxtensor.convert` takes. `method` has been through `checked_method`."""

    format: Formats | None
    activations: Formats | None = None
    include: Filter = None
    exclude: Filter = None
    method: str | None = None
    head: str | Format | None = None


@dataclass(eq=False)
class Job:
    """A weight, and what it is to become. Calibration may revise that, and adds what it learns."""

    weight: Weight
    format: Format
    activations: Format | None
    asked_method: str | None = None
    asked_rule: str | None = None
    keeps_values: bool = False  # It was decoded from the format that it is to have, and only its inputs are wanted.
    largest_input: float = 0.0
    rows_met: int = 0  # Counted where only the largest input is sought.
    input_scale: Tensor | None = None
    packed: BlockScaledTensor | None = None  # The result, from a method that needed the model to find it.
    notes: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.weight.name

    @property
    def method(self) -> str:
        """Searching a format whose scales leave nothing to choose is rounding to nearest."""
        method = self.asked_method or self.format.default_method
        return "rtn" if method == "search" and method not in self.format.scale_rules else method

    @property
    def rule(self) -> str:
        return self.asked_rule or scale_rule(self.format, self.method)


class Plan(NamedTuple):
    jobs: list[Job]
    skipped: dict[str, str]  # The reason for every other weight, by name.


def plan(model: nn.Module, request: Request) -> Plan:
    """Checks the request against a model, which may be on the meta device, and changes nothing."""
    weights = find_weights(model)
    formats = formats_by_weight("format", request.format, weights)
    activations = formats_by_weight("activations", request.activations, weights)
    heads = [] if request.head is None else _heads(weights)
    formats |= formats_by_weight("head", request.head, heads)
    reasons = skip_reasons(weights, request.include, request.exclude, request.format)
    for head in heads:
        reasons.pop(head.name, None)
    reasons |= skip_reasons(heads, "*" if heads else None, None)
    planned = Plan([], {})
    for weight in weights:
        name = weight.name
        if name in formats and name not in reasons:
            inputs = None if weight in heads else activations.get(name)
            planned.jobs.append(Job(weight, formats[name], inputs, request.method))
        else:
            planned.skipped[name] = reasons.get(name, "no pattern gives it a format")
    return planned


def _heads(weights: list[Weight]) -> list[Weight]:
    heads = [weight for weight in weights if any(use.role is Role.HEAD for use in weight.uses)]
    if not heads:
        raise ValueError("this model has no output head that is known as one; leave head out, or name it in include")
    return heads


def checked_method(method: str | None, has_data: bool = False) -> str | None:
    """None stands for each format's default."""
    if method is None:
        return "gptq" if has_data else None
    if not isinstance(method, str) or method.lower() not in METHODS:
        raise ValueError(f"unknown method {method!r}; choose from {', '.join(METHODS)}")
    if method.lower() == "gptq" and not has_data:
        raise ValueError("the gptq method needs calibration data; give some, or use the search method")
    return method.lower()


def scale_rule(format: Format, method: str | None = None) -> str:
    """The rule that a method rounds by. GPTQ starts from the searched result, and keeps it where data is lacking."""
    searches = (method or format.default_method) != "rtn" and "search" in format.scale_rules
    return "search" if searches else format.default_rule
