"""Subclasses of torchtitan's layers that replace only the local product, and so keep every collective."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache
from typing import Any

import spmd_types as spmd
from torch import Tensor
from torchtitan.models.common.linear import GroupedLinear, Linear
from torchtitan.models.common.linear.inplace_wgrad_accum import reject_inplace_wgrad_accum

from mxtensor.training import Recipe, _gather
from mxtensor.training._intercept import TARGETS
from mxtensor.training._target import Target


class _Quantized:
    """It lists its weight as a converted module does, for `monitor`, `undo` and FSDP2's packed gathers."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)  # type: ignore[call-arg]
        vars(self)[TARGETS] = (Target("weight", config.recipe),)
        _gather.offer()

    def _target(self) -> Target | None:
        targets = getattr(self, TARGETS, ())
        return targets[0] if targets else None


class _QuantizedLinear(_Quantized):
    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        target = self._target()
        if target is None:
            return super()._linear(input, weight, bias)  # type: ignore[misc]

        def product() -> Tensor:
            return target.linear(input, weight.flatten(0, -2), None if bias is None else bias.flatten())

        stack = "_" * (weight.dim() - 2)
        return _typed(product, f"...k,{stack}nk->...n", input, weight) if spmd.is_type_checking() else product()


class _QuantizedGroupedLinear(_Quantized):
    def _grouped_mm(self, *, input_RI: Tensor, weight_EOI: Tensor, offsets_E: Tensor) -> Tensor:
        target = self._target()
        if target is None:
            return super()._grouped_mm(input_RI=input_RI, weight_EOI=weight_EOI, offsets_E=offsets_E)  # type: ignore[misc]

        def product() -> Tensor:
            return target.grouped_mm(input_RI, weight_EOI.transpose(1, 2), offsets_E)

        return _typed(product, "ri,_oi->ro", input_RI, weight_EOI) if spmd.is_type_checking() else product()


def _typed(product: Callable[[], Tensor], equation: str, *operands: Tensor) -> Tensor:
    """torchtitan's checker of placements has no rules for our operators, so it is given the product's as a whole."""
    with spmd.no_typecheck():
        out = product()
    return spmd.rules.einsum(equation, *operands, linear_in=(0, 1), out=out)


def has_own_product(layer: type) -> bool:
    """Whether it has replaced the method that we would, as an adapter or another quantizer does."""
    base, method = (Linear, "_linear") if issubclass(layer, Linear) else (GroupedLinear, "_grouped_mm")
    return getattr(layer, method) is not getattr(base, method) and not issubclass(layer, _Quantized)


def quantized_config(config: Any, recipe: Recipe) -> Any:
    values = {field.name: getattr(config, field.name) for field in fields(config) if field.init}
    if isinstance(config, Linear.Config):
        values["inplace_wgrad_accum"] = False
    kind: Any = type(config)
    if not issubclass(config._owner, _Quantized):
        kind = _quantized_layer(kind).Config
    return kind(**values | {"recipe": recipe})


@cache
def _quantized_layer(plain_config: Any) -> Any:
    """Its config inherits the very class that was given, since a transform may have put behaviour there."""
    plain = plain_config._owner
    product: Any = _QuantizedLinear if issubclass(plain, Linear) else _QuantizedGroupedLinear

    class Layer(product, plain):  # type: ignore[misc, valid-type]
        @dataclass(kw_only=True, slots=True)
        class Config(plain_config):
            recipe: Recipe

            def __post_init__(self) -> None:
                if hasattr(plain_config, "__post_init__"):
                    plain_config.__post_init__(self)
                reject_inplace_wgrad_accum(self, "a quantized product returns its weight's gradient")

    Layer.__name__ = Layer.__qualname__ = f"MXTensor{plain.__name__}"
    Layer.Config.__qualname__ = f"{Layer.__name__}.Config"
    return Layer
