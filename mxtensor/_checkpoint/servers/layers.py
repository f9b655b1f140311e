"""The layers that vLLM and SGLang cannot take packed. The two build their models alike, and differ in their tables."""

import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from mxtensor._checkpoint.entries import Form
from mxtensor._checkpoint.servers.base import Export
from mxtensor._formats import FP8_BLOCK, FP8_FORMATS
from mxtensor._model.exemptions import Part
from mxtensor._model.families import EXPERT_NUMBER, GPT_OSS_TYPE
from mxtensor._model.fused import fused_sets
from mxtensor._model.places import NUMBER
from mxtensor._model.weights import Role, Weight

TASK = re.compile("For(CausalLM|ConditionalGeneration)$")
INDEXER = re.compile(r".*\.indexer\.(wk|weights_proj)\.weight")


class Builds(NamedTuple):
    """How a server builds its models. A family is a model's class without its task."""

    label: str
    dense_heads: Collection[str]  # The families whose output head is always dense.
    dense_layers: Mapping[str, str]  # For a family, a pattern of the stored layers that have to be.
    packed_towers: Collection[str] = ()  # The families whose towers were loaded packed.


class Layer(NamedTuple):
    """A stored matrix, or a stack of them."""

    name: str
    form: Form
    weight: Weight | None

    @property
    def experts(self) -> str | None:
        """The module of routed experts that it is in."""
        if self.weight is not None and self.weight.role is Role.EXPERTS:
            return self.weight.name.rpartition(".")[0]
        number = EXPERT_NUMBER.search(self.name)
        return self.name[: number.start() - 1] if number else None

    def has_role(self, role: Role) -> bool:
        return self.weight is not None and any(use.role is role for use in self.weight.uses)


def family_of(export: Export) -> str:
    classes = export.config.get("architectures")
    return TASK.sub("", str(classes[-1])) if isinstance(classes, list) and classes else ""


def layers_of(export: Export) -> list[Layer]:
    return [
        Layer(name, entry.form, export.names.weight(export.origins[name]))
        for name, entry in export.entries.items()
        if len(entry.form.shape) >= 2 and not name.endswith(("bias", "_scale"))
    ]


def experts_of(layers: list[Layer]) -> dict[str, list[Layer]]:
    blocks: dict[str, list[Layer]] = {}
    for layer in layers:
        if layer.experts is not None:
            blocks.setdefault(layer.experts, []).append(layer)
    return blocks


def faults(export: Export, builds: Builds) -> Iterator[str]:
    layers = layers_of(export)
    recipes = {layer.name: layer.form.recipe for layer in layers if len(layer.form.shape) == 2}
    recipes = {name: recipe for name, recipe in recipes.items() if not INDEXER.fullmatch(name)}  # Joined once dense.
    for members in fused_sets(recipes):
        if len({recipes[name] for name in members}) > 1:
            listed = " and ".join(members)
            yield f"servers that run {listed} as one layer will refuse them, since they are not packed alike"
    if "model_type" in export.config and export.names.host.library != "diffusers":
        yield from _expert_faults(export, experts_of(layers), builds.label)
        yield from _dense_faults(layers, family_of(export), builds)
        # They transpose whatever GPT-2 stores as `weight`, and only compressed-tensors' FP4 has another name.
        transposed = (
            layer for layer in layers if layer.has_role(Role.LINEAR) and layer.weight and not layer.weight.axis
        )
        if layer := next((layer for layer in transposed if _is_stored_as_weight(layer, export)), None):
            remedy = "use nvfp4 or mxfp4, and write --to compressed-tensors"
            yield f"{builds.label} would transpose the packed values of Conv1D layers such as {layer.name}; {remedy}"


def _is_stored_as_weight(layer: Layer, export: Export) -> bool:
    return layer.form.format is not None and export.layout.fields(layer.name, layer.form)["data"].name == layer.name


def differences(export: Export, label: str) -> Iterator[str]:
    if any(name.endswith(".kv_b_proj.weight") and entry.form.activations for name, entry in export.entries.items()):
        yield f"as it decodes, {label} folds kv_b_proj into attention, and does not round that layer's activations"


def _expert_faults(export: Export, blocks: Mapping[str, list[Layer]], label: str) -> Iterator[str]:
    is_packed = {layer.form.format is not None for layers in blocks.values() for layer in layers}
    if export.layout.name == "gpt-oss" and False in is_packed:
        yield f"{label} needs all of the experts packed in the gpt-oss layout; exclude none of them"
    elif export.config["model_type"] == GPT_OSS_TYPE and export.layout.name != "gpt-oss" and True in is_packed:
        yield (
            f"{label} reads packed experts of gpt-oss only in the gpt-oss layout, which holds them alone and in mxfp4; "
            "use --format mxfp4 --to gpt-oss"
        )
    mixed = (block for block, layers in blocks.items() if len({layer.form.recipe for layer in layers}) > 1)
    if block := next(mixed, None):
        yield f"{label} runs the experts in {block} as one layer; give all of their matrices one format, or none"


def _dense_faults(layers: list[Layer], family: str, builds: Builds) -> Iterator[str]:
    """One fault for each cause, with the patterns that keep all of its layers dense."""
    causes: dict[str, list[Layer]] = {}
    for layer in layers:
        if layer.form.format and (cause := _cause(layer, family, builds)):
            causes.setdefault(cause, []).append(layer)
    for cause, found in causes.items():
        own = (layer.weight.name if layer.weight else layer.name for layer in found)
        patterns = dict.fromkeys(NUMBER.sub("*", name.removesuffix(".weight")) for name in own)
        exclusion = shlex.join(["--exclude", *patterns])
        remedy = "leave out --head, and do not include it" if found[0].has_role(Role.HEAD) else f"give {exclusion}"
        yield f"{builds.label} {cause}, such as {found[0].name}; {remedy}"


def _cause(layer: Layer, family: str, builds: Builds) -> str | None:
    if layer.has_role(Role.EMBEDDING):
        return "cannot load a packed embedding, or a packed head that is tied to one"
    if layer.has_role(Role.ROUTER):
        return "builds the routers of most models dense"
    if layer.has_role(Role.HEAD) and family in builds.dense_heads:
        return "builds this model's output head dense"
    if layer.has_role(Role.HEAD) and layer.form.format == FP8_BLOCK:
        return "cannot load an output head in fp8_block"
    exemption = layer.weight.uses[0].exemption if layer.weight else None
    if exemption and exemption.part in (Part.TOWER, Part.PROJECTOR) and family not in builds.packed_towers:
        return "builds the towers and projectors of most models dense"
    if (indexer := INDEXER.fullmatch(layer.name)) and not (indexer[1] == "wk" and layer.form.format in FP8_FORMATS):
        return "builds these layers of a sparse attention's indexer dense"
    if family in builds.dense_layers and re.search(builds.dense_layers[family], layer.name):
        return "cannot load some layers of this model packed"
    return None
