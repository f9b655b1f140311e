"""Opens a checkpoint in any layout, as named tensors that are dense or packed."""

import copy
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mxtensor._checkpoint.entries import DTYPES_BY_NAME, Entry, natural_order
from mxtensor._checkpoint.files.containers import Contents, read_json
from mxtensor._checkpoint.files.folders import (
    CONFIG,
    MODELOPT_CONFIG,
    PARAMS,
    Location,
    find_weights_file,
    is_consolidated,
    locate,
    read_shards,
)
from mxtensor._checkpoint.files.watch import Watch
from mxtensor._checkpoint.schemes import detect_layout, fp8, kv_cache, mistral, mlx_models
from mxtensor._checkpoint.schemes.base import CacheScales, Layout, Stored
from mxtensor._checkpoint.schemes.mlx import MLX, with_mlx_settings
from mxtensor._checkpoint.schemes.native import Native
from mxtensor._checkpoint.schemes.raw import rename_fp8_scales
from mxtensor._extras import require
from mxtensor._formats import FLOAT_DTYPES
from mxtensor._model.hosts.diffusers import diffusers_skeleton, is_diffusers_config
from mxtensor._model.hosts.plain import guess_skeleton
from mxtensor._model.hosts.transformers import GENERATION_CONFIG, UnknownModel, skeleton_of
from mxtensor._model.limits import MAX_CONFIG_BYTES, check_config

# Parts of packed weights. Any that the layout left over would be mistaken for a tensor in its own right.
LEFTOVERS = re.compile(
    r"(\.weight_(packed|zero_point|g_idx|global_scale)|weight_scale(_2|_inv)?|[._]pre_quant_scale|\.qweight"
    r"|[._]qdata|_proj_blocks)$"
)


@dataclass
class Checkpoint:
    path: Path
    folder: Path | None  # None for a file that stands alone.
    files: list[Path]
    config: dict[str, Any]  # Without what describes the quantization.
    layout: Layout
    dtype: torch.dtype
    entries: dict[str, Entry]
    sizes: dict[str, int]  # Of each tensor in the files.
    notes: list[str]
    watch: Watch = field(default_factory=Watch)  # Over every file that it was read from.
    cache: CacheScales | None = None  # If its KV cache is FP8.
    metadata: dict[str, str] = field(default_factory=dict)  # Of all its headers.
    params: dict[str, Any] | None = None  # params.json without the quantization, if it is in Mistral's form.

    def size(self, entry: Entry) -> int:
        return sum(self.sizes[name] // self._sharers.get(name, 1) for name in entry.stored)

    @cached_property
    def _sharers(self) -> Counter[str]:
        """How many entries are made from each tensor, as experts are from a stack."""
        return Counter(name for entry in self.entries.values() for name in entry.stored)

    @property
    def is_packed(self) -> bool:
        return any(entry.form.format for entry in self.entries.values())

    def skeleton(self, dtype: torch.dtype | None = None) -> nn.Module:
        """Its transformers or diffusers model, on the meta device."""
        if is_diffusers_config(self.config):
            return diffusers_skeleton(self.config, self.path, dtype or self.dtype, len(self.entries))
        return skeleton_of(self.config, self.path, dtype or self.dtype, self.entries)

    def skeleton_or_guess(self) -> nn.Module:
        try:
            return self.skeleton()
        except (UnknownModel, ImportError) as error:
            cause = error if self.params is None else "the model is in Mistral's own form"
            self.notes.append(f"layers were recognised by their names, since {cause}")
            return guess_skeleton({name: entry.form for name, entry in self.entries.items()})

    def generation_config(self) -> Any:
        settings = require("transformers", "transformers").GenerationConfig
        if self.folder is None or not (path := self.folder / GENERATION_CONFIG).exists():
            return settings.from_model_config(copy.deepcopy(self.config))
        content = read_json(path)
        try:
            return settings.from_dict(content)
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"transformers rejects {path}: {' '.join(str(error).split())}") from error


def open_checkpoint(location: Location, keep_fp8: bool = False) -> Checkpoint:
    """Reads and checks the configuration and the headers, and no weights."""
    path = locate(location)
    weights, folder = find_weights_file(path)
    watch = Watch()
    with watch.unchanged():
        if is_consolidated(weights):
            return replace(_open_consolidated(path, weights, watch, keep_fp8), watch=watch)
        config, settings = read_config(folder, watch)
        return replace(assemble(path, folder, read_shards(weights, watch), config, settings, keep_fp8), watch=watch)


def _open_consolidated(path: Path, weights: Path, watch: Watch, keep_fp8: bool) -> Checkpoint:
    """Its settings go by vLLM's names, so it is read under those, and then given its own again."""
    params = _read_settings(watch.add(weights.parent / PARAMS))
    settings = mistral.take_settings(params)
    check_config(params, weights.parent / PARAMS)
    watch.add(weights.parent / MODELOPT_CONFIG)
    own_modules = {}
    shards = read_shards(weights, watch)
    for file, contents in shards.items():
        if Native.method in contents.metadata:  # It names its tensors itself.
            continue
        entries = {}
        for name, entry in contents.entries.items():
            module, dot, leaf = mistral.CACHE_SCALE.sub(r".\1_scale", name).rpartition(".")
            served = mistral.served_name(module, params)
            own_modules[served] = module
            entries[served + dot + leaf] = entry
        shards[file] = contents._replace(entries=entries)
    config = {"num_hidden_layers": params.get("n_layers"), "dtype": params.get("dtype")}
    source = assemble(path, weights.parent, shards, config, settings, keep_fp8)
    entries = {}
    for name, entry in source.entries.items():
        module, dot, leaf = name.rpartition(".")
        entries[own_modules.get(module, module) + dot + leaf] = entry
    cache = source.cache and {own_modules.get(layer, layer): scales for layer, scales in source.cache.items()}
    return replace(source, entries=entries, cache=cache, params=params)


def read_config(folder: Path | None, watch: Watch | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's configuration, and apart from it the settings of its quantization."""
    if folder is None:
        return {}, {}
    watch = watch or Watch()
    config = _read_settings(watch.add(folder / CONFIG))
    holders = [holder for holder in (config, config.get("text_config")) if isinstance(holder, dict)]
    found = [holder.pop(key, None) for holder in holders for key in ("quantization_config", "compression_config")]
    settings: Any = next(filter(None, found), {})
    if not isinstance(settings, dict):
        raise ValueError(f"quantization_config in {folder / CONFIG} must be a JSON object, not {settings!r}")
    settings = with_mlx_settings(config, settings)
    check_config(config, folder / CONFIG)
    # No model computes in float8. Such weights are read as bfloat16.
    config |= {key: "bfloat16" for key in ("dtype", "torch_dtype") if str(config.get(key)).startswith("float8")}
    if "quant_algo" in settings:  # Older releases of ModelOpt name no method.
        settings = {"quant_method": "modelopt", **settings}
    if settings.get("quant_method", "modelopt") == "modelopt" and watch.add(folder / MODELOPT_CONFIG).exists():
        older = _read_settings(folder / MODELOPT_CONFIG).get("quantization")
        settings = {**(older if isinstance(older, dict) else {}), **settings, "quant_method": "modelopt"}
    return config, settings


def _read_settings(path: Path) -> dict[str, Any]:
    return read_json(path, MAX_CONFIG_BYTES) if path.exists() or path.is_symlink() else {}


def assemble(
    path: Path,
    folder: Path | None,
    shards: Mapping[Path, Contents],
    config: dict[str, Any],
    settings: dict[str, Any],
    keep_fp8: bool = False,
) -> Checkpoint:
    raw = {name: entry for contents in shards.values() for name, entry in contents.entries.items()}
    if not raw:
        raise ValueError(f"{path} holds no tensors")
    metadata = [contents.metadata for contents in shards.values()]
    stored = Stored(path, dict(raw), metadata, settings, _model_dtype(config, raw), keep_fp8)
    layout = detect_layout(stored)
    if not isinstance(layout, Native):
        rename_fp8_scales(stored)
    try:
        packed = layout.read(stored)
        cache = kv_cache.read(stored)
        packed |= fp8.read(stored, layout)
        entries = stored.unclaimed | packed
        if isinstance(layout, MLX):
            config, entries = mlx_models.as_transformers(path, config, entries, stored.notes)
    except (KeyError, TypeError, AttributeError, IndexError, re.error) as error:
        raise ValueError(
            f"the {layout.name} description of {path} is malformed ({type(error).__name__}: {error}); "
            f"restore its {CONFIG}, or download it again"
        ) from error
    for name in stored.unclaimed:
        if LEFTOVERS.search(name):
            remedy = (
                "quantize from the original model" if settings else f"give its folder, with the {CONFIG} it came with"
            )
            raise ValueError(f"{name} in {path} belongs to a quantization scheme that mxtensor cannot read; {remedy}")
    entries = dict(sorted(entries.items(), key=lambda item: natural_order(item[0])))
    sizes = {entry.stored[0] if entry.stored else name: entry.form.nbytes for name, entry in raw.items()}
    source = Checkpoint(path, folder, list(shards), config, layout, stored.dtype, entries, sizes, stored.notes)
    return replace(source, cache=cache, metadata={key: text for each in metadata for key, text in each.items()})


def _model_dtype(config: Mapping[str, Any], entries: Mapping[str, Entry]) -> torch.dtype:
    """The configuration's, or else the one that holds the most values."""
    if declared := DTYPES_BY_NAME.get(str(config.get("dtype") or config.get("torch_dtype"))):
        return declared
    forms = [entry.form for name, entry in entries.items() if not name.endswith(("scale", "scale_2", "scale_inv"))]
    if is_diffusers_config(config):  # What such a model keeps in float32 may outweigh all that is not packed.
        forms = [form for form in forms if form.dtype.itemsize == 2] or forms
    return max(FLOAT_DTYPES, key=lambda dtype: sum(form.values for form in forms if form.dtype == dtype))


def summarized(notes: list[str]) -> list[str]:
    return notes if len(notes) <= 6 else [*notes[:5], f"and {len(notes) - 5} more notes"]
