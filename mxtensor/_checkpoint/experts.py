"""Joins experts into the stacks that models hold, and splits stacks into the layers that some layouts store."""

from collections.abc import Mapping
from functools import lru_cache, partial

from torch import Tensor

from mxtensor._checkpoint.entries import Entry, Form
from mxtensor._model.naming import ModelMap
from mxtensor._model.places import Slab
from mxtensor._tensor import BlockScaledTensor


def join_experts(entries: Mapping[str, Entry], names: ModelMap, notes: list[str]) -> dict[str, Entry]:
    """Replaces the entries of single experts with stacks, under the model's names."""
    joined: dict[str, Entry] = {}
    stacks: dict[str, dict[str, tuple[Slab, Entry]]] = {}
    for name, entry in entries.items():
        place = names.place(name)
        if place is None or place.slab is None:
            joined[name] = entry
        else:
            stacks.setdefault(place.name, {})[name] = place.slab, entry
    for name, members in stacks.items():
        joined[name] = _stack(name, Form.of(names.tensors[name]), members, notes)
    return joined


def _slab_form(slab: Slab, stack: Form) -> Form:
    stack = stack.transposed() if slab.transposed else stack
    return stack._replace(shape=(stack.shape[1] // slab.parts, *stack.shape[2:]), axis=max(stack.axis - 1, 0))


def _cuts_tiles(slab: Slab, form: Form) -> bool:
    """Whether a tile of a layer would take rows from two tiles of its stack."""
    assert form.format is not None
    rows, tile = form.rows[-1], form.format.block_rows
    if slab.interleaved:
        return slab.parts > 1 and rows * slab.parts > tile
    start = slab.part * rows % tile
    return start > 0 and start + rows > tile


def _stack_form(slab: Slab, form: Form, experts: int) -> Form:
    shape = experts, form.shape[0] * slab.parts, *form.shape[1:]
    stack = form._replace(shape=shape, axis=form.axis + 1 if form.format else 0)
    return stack.transposed() if slab.transposed else stack


def _stack(name: str, wanted: Form, members: Mapping[str, tuple[Slab, Entry]], notes: list[str]) -> Entry:
    first, example = next(iter(members.values()))
    found = {(slab.expert, slab.part) for slab, _ in members.values()}
    absent = next((e for e in range(wanted.shape[0]) for part in range(first.parts) if (e, part) not in found), None)
    if absent is not None or len(members) != wanted.shape[0] * first.parts:
        fault = f"has {len(members)} layers" if absent is None else f"lacks expert {absent}"
        raise ValueError(f"the model has {wanted.shape[0]} experts in {name}, but the checkpoint {fault}")
    for member, (slab, entry) in members.items():
        if entry.form.shape != (shape := _slab_form(slab, wanted).shape):
            raise ValueError(f"{member} has shape {entry.form.shape}, but the model needs {shape}")
    # An up layer may start in the middle of a tile, unlike its gate. That changes only how its scales are stored.
    cuts_tiles = any(entry.form.cuts_tiles for _, entry in members.values())
    form = _stack_form(first, example.form._replace(cuts_tiles=cuts_tiles), wanted.shape[0])
    forms = {entry.form._replace(cuts_tiles=cuts_tiles) for _, entry in members.values()}
    if len(forms) > 1 or (form.format and first.parts > 1 and example.form.axis == 0):
        form = Form(wanted.shape, wanted.dtype)
        if any(form.format for form in forms):
            notes.append(f"the experts in {name} are not all packed alike, so they were decoded to one dense tensor")

    def read() -> Tensor:
        stack = form.blank()  # Filled in place, so that no second copy exists.
        for slab, entry in members.values():
            slab.of(stack).copy_(entry.read())
        return stack

    return Entry(form, read, tuple(stored for _, entry in members.values() for stored in entry.stored))


def split_experts(entries: Mapping[str, Entry], names: ModelMap) -> dict[str, tuple[str, Entry]]:
    """Replaces each packed stack, and its bias, with linear layers. Beside each entry is the name it came from."""
    stacks = {}
    for name, entry in entries.items():
        place = names.place(name)
        if entry.form.format and len(entry.form.shape) == 3 and place and names.holds_experts(place.name):
            stacks[name] = place.name
    read_stack = lru_cache(maxsize=1)(lambda name: entries[name].read())  # A stack's layers are read in a row.

    def read(name: str, slab: Slab) -> Tensor:
        layer = slab.of(read_stack(name))
        return layer if isinstance(layer, BlockScaledTensor) else layer.contiguous()

    split = {}
    for name, entry in entries.items():
        stack = name if name in stacks else name.removesuffix("_bias")
        if stack not in stacks:
            split[names.served_name(name)] = name, entry
            continue
        block, layers = names.expert_layers(stack, stacks[stack])
        for expert in range(entry.form.shape[0]):
            for part, layer in enumerate(layers):
                slab = names.slab(stacks[stack], expert, part, len(layers))
                slab = slab._replace(transposed=name == stack and entry.form.axis == 1)
                form = _slab_form(slab, entry.form)
                if form.cuts_tiles:  # Layers that were joined may each have whole tiles of their own.
                    form = form._replace(cuts_tiles=Form.of(read(name, slab)).cuts_tiles)
                elif form.has_tiles:
                    form = form._replace(cuts_tiles=_cuts_tiles(slab, form))
                piece = Entry(form, partial(read, name, slab), entry.stored)
                path = ".".join(filter(None, (block, str(expert), layer, "weight" if name == stack else "bias")))
                split[path] = name, piece
    return split
