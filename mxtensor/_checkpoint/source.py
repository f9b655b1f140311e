"""Opens a checkpoint in any layout, as named tensors that are dense or packed."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from mxtensor._checkpoint.containers import Contents, read_json
from mxtensor._checkpoint.entries import Entry, dtype_name, natural_order
from mxtensor._checkpoint.folders import CONFIG, Location, find_weights_file, locate, read_shards
from mxtensor._checkpoint.layouts import detect_layout, fp8
from mxtensor._checkpoint.layouts.base import Layout, Stored
from mxtensor._formats import FLOAT_DTYPES

# Parts of packed weights. Any that the layout left over would be mistaken for a tensor in its own right.
LEFTOVERS = re.compile(
    r"(\.weight_(packed|zero_point|g_idx|global_scale)|weight_scale(_2|_inv)?|\.pre_quant_scale|\.qweight"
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

    def size(self, entry: Entry) -> int:
        return sum(self.sizes[name] for name in entry.stored)

    @property
    def is_packed(self) -> bool:
        return any(entry.form.format for entry in self.entries.values())


def open_checkpoint(location: Location) -> Checkpoint:
    """Reads and checks the configuration and the headers, and no weights."""
    path = locate(location)
    weights, folder = find_weights_file(path)
    config, settings = read_config(folder)
    return assemble(path, folder, read_shards(weights), config, settings)


def read_config(folder: Path | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's configuration, and apart from it the settings of its quantization."""
    if folder is None:
        return {}, {}
    config = read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}
    holders = [holder for holder in (config, config.get("text_config")) if isinstance(holder, dict)]
    found = [holder.pop(key, None) for holder in holders for key in ("quantization_config", "compression_config")]
    settings: Any = next(filter(None, found), {})
    if not isinstance(settings, dict):
        raise ValueError(f"quantization_config in {folder / CONFIG} must be a JSON object, not {settings!r}")
    if settings.get("quant_method", "modelopt") == "modelopt" and (folder / "hf_quant_config.json").exists():
        older = read_json(folder / "hf_quant_config.json").get("quantization")
        settings = {**(older if isinstance(older, dict) else {}), **settings, "quant_method": "modelopt"}
    return config, settings


def assemble(
    path: Path, folder: Path | None, shards: Mapping[Path, Contents], config: dict[str, Any], settings: dict[str, Any]
) -> Checkpoint:
    raw = {name: entry for contents in shards.values() for name, entry in contents.entries.items()}
    if not raw:
        raise ValueError(f"{path} holds no tensors")
    metadata = [contents.metadata for contents in shards.values()]
    stored = Stored(path, dict(raw), metadata, settings, _model_dtype(config, raw))
    layout = detect_layout(stored)
    try:
        packed = layout.read(stored)
        packed |= fp8.read(stored)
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
    entries = dict(sorted((stored.unclaimed | packed).items(), key=lambda item: natural_order(item[0])))
    sizes = {name: entry.form.nbytes for name, entry in raw.items()}
    return Checkpoint(path, folder, list(shards), config, layout, stored.dtype, entries, sizes, stored.notes)


def _model_dtype(config: Mapping[str, Any], entries: Mapping[str, Entry]) -> torch.dtype:
    """The configuration's, or else the one that holds the most values."""
    declared = config.get("dtype") or config.get("torch_dtype")
    for dtype in FLOAT_DTYPES:
        if dtype_name(dtype) == declared:
            return dtype
    forms = [entry.form for name, entry in entries.items() if not name.endswith(("scale", "scale_2", "scale_inv"))]
    return max(FLOAT_DTYPES, key=lambda dtype: sum(form.values for form in forms if form.dtype == dtype))
