"""Chooses among a model's configs as `mxtensor.training.convert` does among its modules, and replaces them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torchtitan.config.transform import QuantizationConverter
from torchtitan.models.common.embedding import Embedding
from torchtitan.models.common.linear import GroupedLinear, Linear
from torchtitan.models.common.linear.async_linear import AsyncColumnParallelLinear, AsyncRowParallelLinear

from mxtensor._formats import Format
from mxtensor._model.readers import names_weight_of
from mxtensor._quantization.choice import Filter, skip_reasons
from mxtensor.integrations.torchtitan._layers import has_own_product, quantized_config
from mxtensor.training import Recipe, Report
from mxtensor.training._convert import LOOKED_UP, refuse_obstacles, trained_weights
from mxtensor.training._recipe import as_recipe

LAYERS = (Linear.Config, GroupedLinear.Config, Embedding.Config)  # Embeddings tell the language model from its towers.

logger = logging.getLogger(__name__)


class _Place(NamedTuple):
    """Where a layer's config is, as `traverse` gives it."""

    path: str
    config: Any
    parent: Any
    key: Any

    @property
    def name(self) -> str:
        return f"{self.path}.weight".removeprefix(".")


class MXTensorConverter(QuantizationConverter):
    """Gives each `Linear` and `GroupedLinear` of a model's config the three products of `mxtensor.training`.

    Pass `MXTensorConverter.Config(...)` among a model's `converters`. `convert` logs its `report`, and keeps it.

    Args:
        config: Its fields `recipe`, `include`, `exclude` and `strict` are as for `mxtensor.training.convert`.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(QuantizationConverter.Config):
        recipe: str | Format | Recipe = "mxfp8"
        include: Filter = None
        exclude: Filter = None
        strict: bool = False

    def __init__(self, config: Config) -> None:
        self.config = config
        self.report = Report(as_recipe(config.recipe))
        if self.report.recipe.quantization_aware:
            raise ValueError(
                "a quantization_aware recipe ends in mxtensor.training.pack, which cannot pack torchtitan's layers; "
                "export the model, and fine-tune that with mxtensor.training.convert"
            )

    def convert(self, model_config: Any) -> Any:
        """Changes a model's config in place, and returns it."""
        if not hasattr(model_config, "traverse"):
            raise TypeError(
                f"the converter takes a model's config, not a {type(model_config).__name__}; "
                "for a model that is built already, use mxtensor.training.convert"
            )
        places = [_Place(*found) for found in model_config.traverse(LAYERS)]
        weights = {weight.name: weight for weight in trained_weights(_skeleton(places))}
        skipped = skip_reasons(list(weights.values()), self.config.include, self.config.exclude)
        for place in places:
            if place.name not in skipped and 1 in weights[place.name].tensor.shape[-2:]:
                skipped[place.name] = "a vector, which models read without calling its layer"
        obstacles = {place.name: why for place in places if place.name not in skipped and (why := _obstacle(place))}
        if self.config.strict:
            refuse_obstacles(obstacles)
        report = Report(self.report.recipe, skipped=skipped | obstacles)
        _check_shared(places, report.skipped)
        for place in places:
            if place.name not in report.skipped:
                model_config = _replace(model_config, place, quantized_config(place.config, report.recipe))
                report.converted[place.name] = tuple(weights[place.name].tensor.shape)
        self.report = report
        logger.info("%s", report)
        return model_config


def _skeleton(places: Sequence[_Place]) -> nn.Module:
    """The layers alone, under their names. Building the whole model would register its auxiliary losses twice."""
    root = nn.Module()
    for place in places:
        with torch.device("meta"):
            layer = place.config.build()
        if not place.path:
            return layer
        *above, name = place.path.split(".")
        holder = root
        for step in above:
            if not hasattr(holder, step):
                holder.add_module(step, nn.Module())
            holder = getattr(holder, step)
        holder.add_module(name, layer)
    return root


def _obstacle(place: _Place) -> str | None:
    layer = place.config._owner
    holder = getattr(place.parent, "_owner", None)
    if isinstance(place.config, Embedding.Config):
        return LOOKED_UP
    if has_own_product(layer):
        return f"{layer.__name__} has a product of its own; convert before whatever put it there"
    if issubclass(layer, (AsyncColumnParallelLinear, AsyncRowParallelLinear)):
        return f"{layer.__name__} multiplies inside a collective; leave out AsyncTensorParallelTransform"
    if holder is not None and names_weight_of(holder, place.key):
        return f"{holder.__name__} multiplies by it without calling its layer; use mxtensor.training.convert on that"
    return None


def _check_shared(places: Sequence[_Place], skipped: dict[str, str]) -> None:
    """One config may stand for a block that occurs many times."""
    first: dict[tuple[int, Any], _Place] = {}
    for place in places:
        other = first.setdefault((id(place.parent), place.key), place)
        if (other.name in skipped) != (place.name in skipped):
            raise ValueError(
                f"{other.path} and {place.path} are built from one config, so only both or neither can be converted; "
                "give each a copy of it, or change include and exclude"
            )


def _replace(root: Any, place: _Place, config: Any) -> Any:
    if place.parent is None:
        return config
    if isinstance(place.parent, list):
        place.parent[place.key] = config
    else:
        setattr(place.parent, place.key, config)
    return root
