"""The names under which an export's settings list its packed and its dense layers."""

from collections.abc import Mapping
from itertools import takewhile

from torch import nn

from mxtensor._checkpoint.entries import Entry
from mxtensor._checkpoint.schemes.base import Modules, Recipe
from mxtensor._model.drafts import find_drafts, served_modules
from mxtensor._model.exemptions import Part
from mxtensor._model.naming import ModelMap
from mxtensor._model.weights import Role


def listed_modules(entries: Mapping[str, Entry], origins: Mapping[str, str], names: ModelMap) -> Modules:
    """Loaders match these against their own names for modules, so both the stored and the model's are listed."""
    static: set[str] = set()
    heads: list[str] = []
    modules = Modules({}, [], [], static, heads=heads)
    for name, entry in entries.items():
        form, origin = entry.form, origins[name]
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
            static.update(kept if form.static_input else ())
            modules.dense.extend(layer for layer in layers if layer not in kept)
            if weight and not is_experts and not isinstance(weight.uses[0].module, nn.Linear):
                modules.unusual.extend(kept)
            elif weight and weight.role is Role.HEAD:
                heads.extend(kept)
        elif place and is_experts and len(form.shape) == 3:
            modules.dense.append(f"{place.name.rpartition('.')[0]}.*")
        elif len(form.shape) == 2:
            modules.dense.extend(layers)
    modules.dense.extend(_dense_drafts(entries, names))
    modules.dense.extend(_dense_towers(entries, origins, names))
    packed = {layer for layers in modules.packed.values() for layer in layers}
    return modules._replace(dense=[layer for layer in dict.fromkeys(modules.dense) if layer not in packed])


def _dense_towers(entries: Mapping[str, Entry], origins: Mapping[str, str], names: ModelMap) -> list[str]:
    """Patterns, since servers rename and fuse the layers of a tower without telling their settings."""
    towers: dict[str, list[list[str]]] = {}
    for name in entries:
        weight = names.weight(origins[name])
        if weight and (exemption := weight.uses[0].exemption) and exemption.part is Part.TOWER:
            towers.setdefault(exemption.scope, []).append(name.split(".")[:-1])
    starts = map(_common_start, towers.values())
    packed = [name for name, entry in entries.items() if entry.form.format]
    return [f"{start}*" for start in starts if not any(name.startswith(start) for name in packed)]


def _common_start(paths: list[list[str]]) -> str:
    shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    return "".join(f"{parts[0]}." for parts in shared)


def _dense_drafts(entries: Mapping[str, Entry], names: ModelMap) -> list[str]:
    """Patterns, since servers give the layers of multi-token prediction inner names of their own."""
    drafts = find_drafts(entries, names)
    if any(entries[name].form.format for name in drafts):
        stacks = [name for name in drafts if len(entries[name].form.shape) == 3 and ".experts." in name]
        return [f"{name.partition('.experts.')[0]}.experts.*" for name in stacks if not entries[name].form.format]
    modules = list(dict.fromkeys(drafts.values()))
    return [f"{module}.*" for module in [*modules, *served_modules(modules, entries, names)]]
