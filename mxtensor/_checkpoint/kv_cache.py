"""Carries the scales of an FP8 KV cache between a checkpoint's names and a model's attention layers."""

import re
from collections.abc import Iterable
from typing import Any

from torch import nn

from mxtensor._checkpoint.fitting import listed
from mxtensor._checkpoint.schemes.base import CacheScales, Layout
from mxtensor._checkpoint.source import Checkpoint
from mxtensor._checkpoint.streaming import Quantization
from mxtensor._model.kv_cache import HELD_SCALES, without_cache_scales
from mxtensor._model.naming import ModelMap
from mxtensor._quantization.calibration.kv_cache import caching_layers

# Scales of a cache or of inputs, which a source may hold though its settings use none.
LOOSE_SCALE = re.compile(r"\.(k|v|q|kv|prob|input|input_global|activation|[qkv]_proj\.output)_(scale|zero_point)$")


def _stored_names(names: ModelMap, stored: Iterable[str]) -> dict[str, str]:
    """What a checkpoint with these tensors calls each of the model's caching layers."""
    layers = caching_layers(names.model)
    found: dict[str, str] = {}
    for name in stored:
        place = names.place(name)
        layer = place.name.rsplit(".", 2)[0] if place and name.endswith(".weight") else None
        if layer in layers:
            found.setdefault(layer, name.rsplit(".", 2)[0])
    return {layer: found.get(layer, layer) for layer in layers}


def hold(cache: CacheScales | None, names: ModelMap, stored: Iterable[str]) -> None:
    """Leaves the scales on a model that is being loaded, where only `held` looks for them."""
    without_cache_scales(names.model)
    if cache is not None:
        for layer, name in _stored_names(names, stored).items():
            setattr(names.model.get_submodule(layer), HELD_SCALES, cache.get(name, {}))


def holds_scales(model: nn.Module) -> bool:
    """Whether it was loaded with an FP8 KV cache, and no part of it has been quantized since."""
    layers = caching_layers(model).values()
    return bool(layers) and all(HELD_SCALES in vars(layer) for layer in layers)


def held(names: ModelMap, stored: Iterable[str]) -> CacheScales | None:
    if not holds_scales(names.model):
        return None
    layers = {name: names.model.get_submodule(layer) for layer, name in _stored_names(names, stored).items()}
    return {name: roles for name, layer in layers.items() if (roles := getattr(layer, HELD_SCALES))}


def is_wanted(kv_cache: str | None, has_data: bool) -> bool:
    if kv_cache is None:
        return False
    if str(kv_cache).lower() != "fp8":
        raise ValueError(f"unknown KV cache format {kv_cache!r}; the only one is fp8")
    if not has_data:
        raise ValueError(
            "an fp8 KV cache needs calibration data for its scales; give some (--calibration self needs no file)"
        )
    return True


def prepare(source: Checkpoint, work: Quantization, measures: bool) -> None:
    """Asks `work` for new scales if they are wanted, and takes out those of the source that it makes stale."""
    if measures:
        model: Any = work.names.model
        if work.names.host.library != "transformers" or model.config.is_encoder_decoder or not caching_layers(model):
            raise ValueError(
                f"kv_cache is for transformers' decoders that have attention layers, unlike {source.path}; leave it out"
            )
        work.kv_cache = True
        work.cache_scales = dict.fromkeys(caching_layers(model), (1.0, 1.0))  # Until they are measured.
    if not measures and not work.changes_values:
        return
    stale = [name for name in work.entries if LOOSE_SCALE.search(name) and work.names.is_foreign(name)]
    for name in stale:
        del work.entries[name]
    if stale:
        source.notes.append(f"left out, as scales from an earlier quantization: {listed(stale)}")
    if source.cache is not None and not measures:
        source.notes.append(
            "the source's FP8 KV cache is not carried over, since its scales were for other weights; "
            "--kv-cache fp8 measures new ones"
        )


def to_write(source: Checkpoint, work: Quantization, layout: Layout) -> CacheScales | None:
    if not work.kv_cache:
        return None if work.changes_values else source.cache
    if not layout.holds_cache:
        raise ValueError(f"the {layout.name} layout has no place for a KV cache's scales; leave kv_cache out")
    if not work.cache_scales:
        raise ValueError("no attention layer met the calibration data, so the KV cache has no scales; give other data")
    layers = _stored_names(work.names, work.entries)
    return {layers[layer]: {"k": [keys], "v": [values]} for layer, (keys, values) in work.cache_scales.items()}
