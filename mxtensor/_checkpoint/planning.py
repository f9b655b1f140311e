"""Plans a checkpoint's files from the forms of its tensors."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from torch import nn

from mxtensor._checkpoint.entries import Entry, Form, natural_order
from mxtensor._checkpoint.experts import split_experts
from mxtensor._checkpoint.files.folders import CONFIG, INDEX, WEIGHTS
from mxtensor._checkpoint.schemes.base import OWN_LAYOUT, Layout, Modules, Recipe
from mxtensor._model.fused import fused_sets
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

    def stored_forms(self, name: str) -> dict[str, Form]:
        form = self.entries[name].form
        return dict(self.layout.fields(name, form).values()) if form.format else {name: form}

    def size(self, name: str) -> int:
        return sum(form.nbytes for form in self.stored_forms(name).values())

    def header(self, file: str) -> tuple[dict[str, Form], dict[str, str]]:
        """A shard's stored tensors, and its metadata."""
        members = self.shards[file]
        forms = {stored: form for name in members for stored, form in self.stored_forms(name).items()}
        return forms, self.layout.metadata({name: self.entries[name].form for name in members})

    def file_names(self) -> list[str]:
        """In the order that they appear in the target, which looks like a model only once the last has."""
        return sorted([*self.copies, *self.shards, *self.documents], key=lambda n: (n == CONFIG, n in (WEIGHTS, INDEX)))


def plan_output(
    entries: Mapping[str, Entry], names: ModelMap, layout: Layout, config: Mapping[str, Any], shard_size: int | str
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
    _plan_shards(output, limit)
    config, modules = dict(config), _modules(output, names)
    if modules.packed:
        config["quantization_config"] = layout.describe(modules)
        output.documents |= layout.extra_files(modules)
        output.notes += layout.remarks(modules) + (_broken_groups(output) if layout.splits_experts else [])
        output.notes += _unreadable(output, names, modules) if layout.name == "compressed-tensors" else []
    if config:
        output.documents[CONFIG] = config
    return output


def _check_axes(entries: Mapping[str, Entry], names: ModelMap, layout: Layout) -> None:
    for name, entry in entries.items():
        form = entry.form
        if form.format and form.axis != (
            names.input_axis(name, form.shape) if names.weight(name) else len(form.shape) - 1
        ):
            raise ValueError(f"{layout.name} blocks weights along their inputs, but not so {name}; {OWN_LAYOUT}")


def _plan_shards(output: Output, limit: int) -> None:
    shards: list[list[str]] = [[]]
    filled = 0
    for name in output.entries:
        size = output.size(name)
        if shards[-1] and (filled + size > limit or len(shards[-1]) == MAX_SHARD_ENTRIES):
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += size
    files = [f"model-{index + 1:05}-of-{len(shards):05}.safetensors" for index in range(len(shards))]
    output.shards = dict(zip(files if len(shards) > 1 else [WEIGHTS], shards, strict=True))
    shard_of: dict[str, str] = {}
    for file, members in output.shards.items():
        for stored in (stored for name in members for stored in output.stored_forms(name)):
            if stored in shard_of:
                raise ValueError(f"two tensors would be stored as {stored}; rename one, or {OWN_LAYOUT}")
            shard_of[stored] = file
    if len(shards) > 1:
        output.documents[INDEX] = {
            "metadata": {"total_size": sum(map(output.size, output.entries))},
            "weight_map": shard_of,
        }


def _modules(output: Output, names: ModelMap) -> Modules:
    """Loaders match these against their own names for modules, so both the stored and the model's are listed."""
    modules = Modules({}, [], [])
    for name, entry in output.entries.items():
        form, origin = entry.form, output.origins[name]
        place, weight = names.place(origin), names.weight(origin)
        is_experts = place is not None and names.holds_experts(place.name)
        own = [] if weight is None or is_experts else [use.name for use in weight.uses]
        own += place.converter.made_with(place.name) if place and place.converter else []
        layers = [n.removesuffix(".weight") for n in dict.fromkeys([name, *own]) if n.endswith(".weight")]
        if form.format:
            # A tied layer only borrows the weight, and has no parts of its own.
            tied = {use.layer for use in weight.uses if use.name != place.name} if weight and place else set()
            kept = [layer for layer in layers if layer not in tied]
            modules.packed.setdefault(Recipe(form.format, form.activations), []).extend(kept or [name])
            modules.dense.extend(layer for layer in layers if layer not in kept)
            if weight and not is_experts and not isinstance(weight.uses[0].module, nn.Linear):
                modules.unusual.extend(kept)
        elif place and is_experts and len(form.shape) == 3:
            modules.dense.append(f"{place.name.rpartition('.')[0]}.*")
        elif len(form.shape) == 2:
            modules.dense.extend(layers)
    packed = {layer for layers in modules.packed.values() for layer in layers}
    return modules._replace(dense=[layer for layer in dict.fromkeys(modules.dense) if layer not in packed])


def _unreadable(output: Output, names: ModelMap, modules: Modules) -> list[str]:
    split = (name for name, origin in output.origins.items() if name != origin and names.is_foreign(name))
    example = next(chain(modules.unusual, split), None)
    if example is None or names.host.library is None:
        return []
    return [f"transformers' own loader cannot read packed layers such as {example}; load them with mxtensor.load"]


def _broken_groups(output: Output) -> list[str]:
    return [
        f"servers that run {' and '.join(members)} as one layer will refuse them, since they are not packed alike"
        for members in fused_sets(name for name, entry in output.entries.items() if len(entry.form.shape) == 2)
        if len({output.entries[name].form.recipe for name in members}) > 1
    ]
