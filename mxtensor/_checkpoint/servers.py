"""What the programs that read our exports need of them, and notes on where an export falls short."""

from collections.abc import Mapping
from itertools import chain
from typing import NamedTuple

from torch import nn

from mxtensor._checkpoint.entries import Entry
from mxtensor._checkpoint.schemes.base import Layout, Modules, Recipe
from mxtensor._formats import MXFP4, MXFP8
from mxtensor._model.fused import fused_sets
from mxtensor._model.naming import ModelMap

# An export in another tool's layout has this key in its `quantization_config`, and `from_pretrained` then uses our
# reader. A tool that writes the model again writes its own settings, and so drops it.
MARK = "mxtensor_version"
REMEDY = "use mxtensor.load, or import mxtensor.integrations.transformers first"


class Server(NamedTuple):
    name: str
    layouts: tuple[str, ...]  # The ones with which the needs below apply.
    fuses: bool = False  # It runs each set of fused layers as one, under one recipe.
    # It finds packed weights only in linear layers, and under the names of the model's own checkpoints.
    own_linear_layers_only: bool = False


SERVERS = (
    Server("vllm", ("compressed-tensors", "modelopt"), fuses=True),
    Server("transformers", ("compressed-tensors",), own_linear_layers_only=True),
)


def listed_modules(entries: Mapping[str, Entry], origins: Mapping[str, str], names: ModelMap) -> Modules:
    """Loaders match these against their own names for modules, so both the stored and the model's are listed."""
    modules = Modules({}, [], [])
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
            modules.dense.extend(layer for layer in layers if layer not in kept)
            if weight and not is_experts and not isinstance(weight.uses[0].module, nn.Linear):
                modules.unusual.extend(kept)
        elif place and is_experts and len(form.shape) == 3:
            modules.dense.append(f"{place.name.rpartition('.')[0]}.*")
        elif len(form.shape) == 2:
            modules.dense.extend(layers)
    packed = {layer for layers in modules.packed.values() for layer in layers}
    return modules._replace(dense=[layer for layer in dict.fromkeys(modules.dense) if layer not in packed])


def server_notes(
    layout: Layout, entries: Mapping[str, Entry], origins: Mapping[str, str], names: ModelMap, modules: Modules
) -> list[str]:
    """`origins` has the name of each entry before any experts were split."""
    servers = [server for server in SERVERS if layout.name in server.layouts]
    recipes = {name: entry.form.recipe for name, entry in entries.items() if len(entry.form.shape) == 2}
    notes = [
        f"servers that run {' and '.join(members)} as one layer will refuse them, since they are not packed alike"
        for members in fused_sets(recipes if any(server.fuses for server in servers) else ())
        if len({recipes[name] for name in members}) > 1
    ]
    for server in servers:
        if server.own_linear_layers_only and names.host.library == server.name:
            split = (name for name, origin in origins.items() if name != origin and names.is_foreign(name))
            if example := next(chain(modules.unusual, split), None):
                notes.append(
                    f"without mxtensor, {server.name}' own loader cannot read packed layers such as {example}; {REMEDY}"
                )
            elif fault := _fault_with_experts(entries, names, modules):
                notes.append(f"without mxtensor, {server.name} {fault}; {REMEDY}")
    # It does not know the layout. It refuses weights of half the width, but takes 8-bit codes for the values.
    if (layout.name, names.host.library) == ("modelopt", "transformers") and {r.format for r in modules.packed} == {
        MXFP8
    }:
        notes.append(f"without mxtensor, transformers loads this layout's weights but not their scales; {REMEDY}")
    return notes


def _fault_with_experts(entries: Mapping[str, Entry], names: ModelMap, modules: Modules) -> str | None:
    """transformers decodes stacked experts by code of its own, which assumes the first scheme in config.json."""
    forms = [entry.form for name, entry in entries.items() if (place := names.place(name)) and place.slab]
    recipes = {Recipe(form.format, form.activations) for form in forms if form.format}
    first = next(iter(modules.packed))
    if any(recipe.format.has_global_scale for recipe in recipes):
        return "drops the global scale of each of these experts, and gives wrong results with no error"
    if recipes - {Recipe(MXFP4, None)} or recipes - {first}:
        return "misreads or refuses these experts: it reads only MXFP4 ones with dense activations, in the first scheme"
    if first.format.element.bits == 4 and not all(form.format for form in forms):
        return "refuses dense experts beside 4-bit layers"
    return None


def own_layout_notes(layout: Layout, names: ModelMap) -> list[str]:
    if (layout.name, names.host.library) != ("mxtensor", "transformers"):
        return []
    return [f"without mxtensor, transformers only warns, and leaves the packed layers random; {REMEDY}"]
