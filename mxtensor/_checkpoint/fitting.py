"""Makes a model's tensors from a checkpoint's entries, and tells beforehand whether the two belong together."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxtensor._checkpoint.entries import Entry, Form, with_dtype
from mxtensor._checkpoint.experts import join_experts
from mxtensor._checkpoint.schemes.base import Layout, LinearLayout
from mxtensor._checkpoint.schemes.comfyui import ComfyUI
from mxtensor._checkpoint.schemes.mlx import MLX
from mxtensor._checkpoint.schemes.raw import decoded
from mxtensor._checkpoint.schemes.swizzled import Padded, without_padding
from mxtensor._checkpoint.source import Checkpoint
from mxtensor._formats import NVFP4
from mxtensor._model.families import OBSOLETE
from mxtensor._model.limits import MAX_COMPUTED_BYTES
from mxtensor._model.naming import ModelMap
from mxtensor._model.places import NUMBER
from mxtensor._model.weights import Role
from mxtensor._tensor import BlockScaledTensor
from mxtensor._tensor.copies import in_preferred_layout

BELONG_TOGETHER = "check that config.json, or the model, belongs to these weights"


class Loader(NamedTuple):
    """Some of a checkpoint's entries, and functions that make the model's tensors from them."""

    entries: list[Entry]
    read: Callable[[], dict[str, Tensor]]
    describe: Callable[[], dict[str, Tensor]]  # On the meta device, and without reading.


def source_entries(source: Checkpoint, names: ModelMap) -> dict[str, Entry]:
    """Turns weights that a layout stored as (out, in), or padded, the way that the model has them."""
    entries = source.entries | {
        name: entry.transposed()
        for name, entry in source.entries.items()
        if source.layout.puts_inputs_last(entry) and names.input_axis(name, entry.form.shape) == entry.form.axis - 1
    }
    for name, entry in entries.items() if isinstance(source.layout, Padded) else ():
        if entry.form.format and (weight := names.weight(name)) is not None:
            entries[name] = without_padding(entry, tuple(weight.tensor.shape))
    return entries


def with_dense_tables(source: Checkpoint, entries: Mapping[str, Entry], names: ModelMap) -> dict[str, Entry]:
    """MLX packs embeddings and routers like any layer, and servers read them only as dense."""
    packed = [name for name, entry in entries.items() if entry.form.format and isinstance(source.layout, MLX)]
    tables = [
        name for name in packed if (weight := names.weight(name)) and weight.role in (Role.EMBEDDING, Role.ROUTER)
    ]
    if tables:
        source.notes.append(f"decoded to dense, as servers need: {listed(tables)}; --to mxtensor keeps them packed")
    return {**entries, **{name: decoded(entries[name]) for name in tables}}


def without_dynamic_nvfp4(source: Checkpoint, entries: Mapping[str, Entry], layout: Layout) -> dict[str, Entry]:
    """ComfyUI finds the scale of NVFP4 activations as it runs, which servers cannot. It is too late to calibrate."""
    if not isinstance(source.layout, ComfyUI) or not isinstance(layout, LinearLayout):
        return dict(entries)
    dynamic = [
        name for name, entry in entries.items() if entry.form.activations == NVFP4 and not entry.form.static_input
    ]
    if dynamic:
        source.notes.append(f"the activations of {listed(dynamic)} stay dense, as {layout.name} needs calibrated ones")
    return {**entries, **{name: entries[name].with_activations(None) for name in dynamic}}


def loaders(entries: Mapping[str, Entry], names: ModelMap, notes: list[str]) -> dict[str, Loader]:
    """How to make each of the model's tensors that the entries hold, by the first name of those made together."""
    groups: dict[str, dict[str, Entry]] = {}
    for name, entry in join_experts(entries, names, notes).items():
        is_stack = name not in entries
        place = names.place(name)
        if is_stack or place is not None:
            groups.setdefault(name if is_stack or place is None else place.name, {})[name] = entry

    def make(target: str, members: dict[str, Entry], tensor_of: Callable[[Entry], Tensor]) -> dict[str, Tensor]:
        places = {name: place for name in members if name in entries and (place := names.place(name))}
        converter = next((place.converter for place in places.values()), None)
        if converter is not None:
            return converter.run(
                target, [(name, places[name].pattern, tensor_of(each)) for name, each in members.items()]
            )
        if len(members) > 1:
            raise ValueError(f"the checkpoint holds {target} twice, as {' and '.join(members)}; remove one")
        return {target: tensor_of(next(iter(members.values())))}

    def read(target: str, members: dict[str, Entry]) -> dict[str, Tensor]:
        made = make(target, members, lambda entry: entry.read())
        if any(entry.form.format for entry in members.values()) and not all(Form.of(t).format for t in made.values()):
            notes.append(f"{target} is decoded to a dense tensor, since transformers rearranges it across its blocks")
        return made

    def describe(target: str, members: dict[str, Entry]) -> dict[str, Tensor]:
        try:
            with torch.device("meta"):
                return make(target, members, lambda entry: torch.empty(entry.form.shape, dtype=entry.form.dtype))
        except (RuntimeError, KeyError, IndexError) as error:
            raise ValueError(
                f"cannot make {target} from {listed(list(members))} ({error}); {BELONG_TOGETHER}"
            ) from error

    return {
        name: Loader(list(members.values()), partial(read, name, members), partial(describe, name, members))
        for name, members in groups.items()
    }


def fitted(name: str, tensor: Tensor, wanted: Tensor, dtype: torch.dtype, device: Any) -> Tensor:
    """A tensor from a checkpoint, ready to take the place of `wanted`."""
    _check_tensor(name, tensor, wanted)
    tensor = with_dtype(tensor, dtype).to(device)
    return in_preferred_layout(tensor) if isinstance(tensor, BlockScaledTensor) else tensor


def _check_tensor(name: str, tensor: Tensor, wanted: Tensor) -> None:
    if tensor.shape != wanted.shape:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)} in the checkpoint, but the model needs {tuple(wanted.shape)}; "
            f"{BELONG_TOGETHER}"
        )
    if wanted.is_floating_point() and not tensor.is_floating_point():
        raise ValueError(f"{name} is stored as {tensor.dtype} with no scales; start from the original model")


def checked_loaders(source: Checkpoint, names: ModelMap, notes: list[str]) -> list[Loader]:
    """Raises, before any weight is read, unless the checkpoint has all that the model needs, in the right shapes."""
    found = list(loaders(source_entries(source, names), names, notes).values())
    supplied = set()
    for loader in found:
        for name, tensor in loader.describe().items():
            _check_tensor(name, tensor, names.tensors[name])
            supplied.add(id(names.tensors[name]))  # And so every name that is tied to it.
    absent = {name: tensor for name, tensor in names.tensors.items() if id(tensor) not in supplied}
    if missing := _unexcused(absent, getattr(names.model, "_keys_to_ignore_on_load_missing", None)):
        raise ValueError(
            f"{source.path} lacks {listed(missing)}, which the model needs; check that the two belong together"
        )
    absent |= {name: buffer for name, buffer in names.model.named_buffers() if name not in names.tensors}
    sizes = {name: tensor.nbytes for name, tensor in absent.items() if tensor.is_meta}
    if sum(sizes.values()) > MAX_COMPUTED_BYTES:
        raise ValueError(
            f"the model of {source.path} would compute {sum(sizes.values()):,} bytes of tables such as "
            f"{max(sizes, key=sizes.__getitem__)}, over the limit of {MAX_COMPUTED_BYTES:,}; correct its config.json"
        )
    return found


def unused_tensors(source: Checkpoint, names: ModelMap) -> list[str]:
    excused = [*OBSOLETE, *(getattr(names.model, "_keys_to_ignore_on_load_unexpected", None) or ())]
    return _unexcused([name for name in source.entries if names.place(name) is None], excused)


def unknown_scales(source: Checkpoint, names: ModelMap) -> list[str]:
    """Those that lie beside one of the model's quantized weights, though neither its scheme nor the model has them."""
    quantized = {name for name, entry in source.entries.items() if entry.form.format or len(entry.stored) > 1}
    layers = {name.rpartition(".")[0] for name in quantized if names.weight(name)}
    unused = [name.rpartition(".") for name in unused_tensors(source, names)]
    return [f"{layer}.{leaf}" for layer, _, leaf in unused if layer in layers and "scale" in leaf]


def check_whole(source: Checkpoint, names: ModelMap) -> None:
    """Raises unless the weights fill the configuration's model, and it leaves out none of their layers or biases.

    Other unused tensors, such as a layer that predicts further tokens, have parts of their own kind and may stay.
    """
    checked_loaders(source, names, [])
    unused = set(unused_tensors(source, names))
    usual = {NUMBER.sub("*", name) for name in source.entries if names.place(name)}
    layers: dict[str, list[str]] = {}
    for name in source.entries:
        if number := NUMBER.search(name):
            layers.setdefault(name[: number.end()], []).append(name)
    disowned = [
        layer
        for layer, members in layers.items()
        if unused.intersection(members) and all(not names.place(n) and NUMBER.sub("*", n) in usual for n in members)
    ]
    for name in sorted(unused):
        weight = names.weight(f"{name.removesuffix('.bias')}.weight") if name.endswith(".bias") else None
        if weight is not None and weight.role is Role.LINEAR:
            disowned.append(name)
    if disowned:
        raise ValueError(
            f"{source.path} holds {listed(disowned)}, which the model in its config.json does not have; "
            "correct the config, or remove those tensors"
        )


def missing_layers(source: Checkpoint) -> str | None:
    """A doubt about a model of unknown class. It is no more, since such a model may share its layers or skip some."""
    declared = source.config.get("num_hidden_layers")
    found = {number[0] for name in source.entries if (number := NUMBER.search(name))}
    if isinstance(declared, int) and 0 < len(found) < declared:
        return (
            f"config.json sets num_hidden_layers to {declared}, but the weights hold {len(found)}; are they complete?"
        )
    return None


def _unexcused(names: Iterable[str], patterns: Iterable[str] | None) -> list[str]:
    return sorted(name for name in names if not any(re.search(pattern, name) for pattern in patterns or ()))


def listed(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
