"""What transformers makes of an export where mxtensor is not there to read it."""

from collections.abc import Iterator, Mapping
from itertools import chain

from mxtensor._checkpoint.entries import Entry
from mxtensor._checkpoint.schemes.base import Layout, Modules, Recipe
from mxtensor._checkpoint.servers.base import Export
from mxtensor._formats import FP8, FP8_BLOCK, FP8_TENSOR, MXFP4
from mxtensor._model.naming import ModelMap

# An export in another tool's layout has this key in its `quantization_config`, and `from_pretrained` then uses our
# reader. A tool that writes the model again writes its own settings, and so drops it.
MARK = "mxtensor_version"
REMEDY = "use mxtensor.load, or import mxtensor.integrations.transformers first"


def transformers_notes(export: Export) -> Iterator[str]:
    names, modules = export.names, export.modules
    if names.host.library != "transformers":
        return
    if export.layout.name == "compressed-tensors":
        # It finds packed weights only in linear layers, and under the names of the model's own checkpoints.
        split = (name for name, origin in export.origins.items() if name != origin and names.is_foreign(name))
        if example := next(chain(modules.unusual, split), None):
            yield f"without mxtensor, transformers' own loader cannot read packed layers such as {example}; {REMEDY}"
        elif fault := _fault_with_experts(export.entries, names, modules):
            yield f"without mxtensor, transformers {fault}; {REMEDY}"
        forms = [entry.form for entry in export.entries.values() if entry.form.activations == FP8_BLOCK]
        if any(form.length % FP8_BLOCK.block for form in forms):
            yield f"without mxtensor, transformers cannot run fp8_block activations in part of a block; {REMEDY}"
    # It does not know the layout. It refuses weights of half the width, but takes 8-bit codes for the values.
    if export.layout.name == "modelopt" and all(recipe.format.element.bits == 8 for recipe in modules.packed):
        yield f"without mxtensor, transformers loads this layout's weights but not their scales; {REMEDY}"


def _fault_with_experts(entries: Mapping[str, Entry], names: ModelMap, modules: Modules) -> str | None:
    """transformers decodes stacked experts by code of its own, which assumes the first scheme in config.json."""
    forms = [entry.form for name, entry in entries.items() if (place := names.place(name)) and place.slab]
    recipes = {Recipe(form.format, form.activations) for form in forms if form.format}
    first = next(iter(modules.packed))
    if any(recipe.format.has_global_scale for recipe in recipes):
        return "drops the global scale of each of these experts, and gives wrong results with no error"
    if recipes == {first} and first.format in (FP8, FP8_TENSOR) and all(form.format for form in forms):
        return "leaves the activations of these experts dense" if first.activations else None
    if recipes - {Recipe(MXFP4, None)} or recipes - {first}:
        known = "MXFP4, fp8 or fp8_tensor ones with dense activations, in the first scheme"
        return f"misreads or refuses these experts: it reads only {known}"
    if first.format.element.bits == 4 and not all(form.format for form in forms):
        return "refuses dense experts beside 4-bit layers"
    return None


def own_layout_notes(layout: Layout, names: ModelMap) -> list[str]:
    if (layout.name, names.host.library) != ("mxtensor", "transformers"):
        return []
    return [f"without mxtensor, transformers only warns, and leaves the packed layers random; {REMEDY}"]
