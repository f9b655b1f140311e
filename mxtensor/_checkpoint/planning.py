"""Plans a checkpoint's files from the forms of its tensors."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mxtensor._checkpoint.entries import Entry, Form, natural_order
from mxtensor._checkpoint.experts import split_experts
from mxtensor._checkpoint.files.folders import CONFIG, USUAL_NAMES
from mxtensor._checkpoint.schemes.base import OWN_LAYOUT, CacheScales, Layout
from mxtensor._checkpoint.schemes.comfyui import KEPT_METADATA, ComfyUI
from mxtensor._checkpoint.schemes.groups import OWN_FORMATS
from mxtensor._checkpoint.schemes.native import FIRST_VERSION, FP8_VERSION, Native
from mxtensor._checkpoint.servers import (
    MARK,
    Export,
    Server,
    Verdict,
    listed_modules,
    review,
    transformers_notes,
    with_routing,
)
from mxtensor._model.connection import connect
from mxtensor._model.naming import ModelMap

DEFAULT_SHARD_SIZE = "2GB"
MAX_SHARD_ENTRIES = 25_000  # Keeps a header far below what readers accept.
UNITS = {"": 1, "k": 1000, "m": 1000**2, "g": 1000**3, "t": 1000**4}
UNITS |= {f"{unit}i": 1024**power for power, unit in enumerate("kmgt", 1)}


def parse_size(size: int | str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*) *([kmgt]i?|)b?", str(size).strip().lower())
    if match is None or float(match[1]) * UNITS[match[2]] < 1:
        raise ValueError(f"a shard size is a number of bytes, or such as '500MB' or '2GiB', not {size!r}")
    return int(float(match[1]) * UNITS[match[2]])


@dataclass
class Output:
    """A checkpoint that is checked and ready to write."""

    layout: Layout
    entries: dict[str, Entry]
    origins: dict[str, str]  # The name that each entry had before any experts were split.
    notes: list[str]
    shards: dict[str, list[str]] = field(default_factory=dict)
    documents: dict[str, Any] = field(default_factory=dict)  # JSON files, by name.
    copies: dict[str, Path] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)  # From the headers of the source.
    verdict: Verdict = field(default_factory=Verdict)
    revised: dict[str, Entry] = field(default_factory=dict)  # The given entries that had to change, by origin.

    def stored_forms(self, name: str) -> dict[str, Form]:
        form = self.entries[name].form
        return dict(self.layout.fields(name, form).values()) if form.format else {name: form}

    def size(self, name: str) -> int:
        return sum(form.nbytes for form in self.stored_forms(name).values())

    def header(self, file: str) -> tuple[dict[str, Form], dict[str, str]]:
        """A shard's stored tensors, and its metadata."""
        members = self.shards[file]
        forms = {stored: form for name in members for stored, form in self.stored_forms(name).items()}
        wanted = KEPT_METADATA if isinstance(self.layout, ComfyUI) else ()
        kept = {key: text for key, text in self.metadata.items() if key in wanted}
        return forms, kept | self.layout.metadata({name: self.entries[name].form for name in members})

    def file_names(self) -> list[str]:
        """In the order that they appear in the target, which looks like a model only once the last has."""
        return sorted([*self.copies, *self.shards, *self.documents], key=lambda n: (n == CONFIG, n in USUAL_NAMES))


def plan_output(
    entries: Mapping[str, Entry],
    names: ModelMap,
    layout: Layout,
    config: Mapping[str, Any],
    shard_size: int | str,
    server: Server | None = None,
    cache: CacheScales | None = None,
) -> Output:
    limit = parse_size(shard_size)
    entries = dict(sorted(entries.items(), key=lambda item: natural_order(item[0])))
    if layout.inputs_last:
        _check_axes(entries, names, layout)
    pieces = split_experts(entries, names) if layout.splits_experts else {n: (n, e) for n, e in entries.items()}
    output = Output(layout, {}, {name: origin for name, (origin, _) in pieces.items()}, [])
    for name, (_, entry) in pieces.items():
        if entry.form.format and layout.inputs_last and entry.form.axis == len(entry.form.shape) - 2:
            entry = entry.transposed()
        if entry.form.format:
            layout.check(name, entry.form)
        output.entries[name] = entry
    modules = listed_modules(output.entries, output.origins, names)
    modules = modules._replace(cache=_add_cache(output, cache, bool(modules.packed)))
    _plan_shards(
        output, math.inf if isinstance(layout, ComfyUI) else limit, names.host.weights_stem
    )  # It reads one file.
    config = with_routing(config) if layout.splits_experts else dict(config)
    if modules.packed:
        settings = config["quantization_config"] = layout.describe(modules)
        if not isinstance(layout, Native):
            settings[MARK] = FP8_VERSION if OWN_FORMATS in settings else FIRST_VERSION
        connect(names.model)  # So that `from_pretrained` reads the result rightly in this process.
        output.documents |= layout.extra_files(modules)
        output.notes += layout.remarks(modules)
    export = Export(layout, output.entries, output.origins, names, modules, config)
    output.verdict = review(export, server)
    if modules.packed:
        output.notes += [*output.verdict.faults, *transformers_notes(export)]
    if config:
        output.documents[CONFIG] = config
    return output


def _add_cache(output: Output, cache: CacheScales | None, is_packed: bool) -> CacheScales | None:
    """Adds a KV cache's scales where there is a place for them, and gives those that it added."""
    if cache is None:
        return None
    if not (output.layout.holds_cache and is_packed):
        holder = f"the {output.layout.name} layout" if is_packed else "a model with no packed weight"
        output.notes.append(f"the FP8 KV cache and its scales are left out, since {holder} has no place for them")
        return None
    scales = output.layout.cache_entries(cache)
    output.entries |= scales
    output.origins |= {name: name for name in scales}
    return cache


def _check_axes(entries: Mapping[str, Entry], names: ModelMap, layout: Layout) -> None:
    for name, entry in entries.items():
        form = entry.form
        if form.format and form.axis != (
            names.input_axis(name, form.shape) if names.weight(name) else len(form.shape) - 1
        ):
            raise ValueError(f"{layout.name} blocks weights along their inputs, but not so {name}; {OWN_LAYOUT}")


def _plan_shards(output: Output, limit: float, stem: str) -> None:
    shards: list[list[str]] = [[]]
    filled = 0
    for name in output.entries:
        size = output.size(name)
        if shards[-1] and (filled + size > limit or len(shards[-1]) == MAX_SHARD_ENTRIES):
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += size
    files = [f"{stem}-{index + 1:05}-of-{len(shards):05}.safetensors" for index in range(len(shards))]
    output.shards = dict(zip(files if len(shards) > 1 else [f"{stem}.safetensors"], shards, strict=True))
    shard_of: dict[str, str] = {}
    for file, members in output.shards.items():
        for stored in (stored for name in members for stored in output.stored_forms(name)):
            if stored in shard_of:
                raise ValueError(f"two tensors would be stored as {stored}; rename one, or {OWN_LAYOUT}")
            shard_of[stored] = file
    if len(shards) > 1:
        output.documents[f"{stem}.safetensors.index.json"] = {
            "metadata": {"total_size": sum(map(output.size, output.entries))},
            "weight_map": shard_of,
        }
