"""Reaches the tensors that accelerate has offloaded. The model holds only stand-ins for them, on the meta device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from mxtensor import _compat
from mxtensor._model.weights import Weight


class Slot(NamedTuple):
    """A place in a module, and where its hook finds the values for each call."""

    table: dict[str, Any]
    attribute: str
    store: Any
    key: str

    def keep(self, tensor: Tensor) -> None:
        """Puts new values in the store, in the CPU's memory, and lets go of the old ones. No file changes."""
        store, key = self.store, self.key
        while hasattr(store, "prefix"):
            store, key = store.dataset, store.prefix + key
        getattr(store, "state_dict", store)[key] = tensor.detach().cpu()
        self.table[self.attribute] = nn.Parameter(tensor.detach().to("meta"), tensor.requires_grad)


class Offload:
    def __init__(self, model: nn.Module) -> None:
        self.slots = {(id(slot.table), slot.attribute): slot for module in model.modules() for slot in _slots(module)}

    def of(self, weights: Iterable[Weight]) -> list[Slot]:
        places = [(id(_compat.parameters_of(use.module)), use.attribute) for weight in weights for use in weight.uses]
        return [self.slots[place] for place in dict.fromkeys(places) if place in self.slots]

    @contextmanager
    def fetched(self, weights: Iterable[Weight] | None = None) -> Iterator[None]:
        """These weights, or all tensors, are in the model for a while. Any that is replaced stays replaced."""
        slots = list(self.slots.values()) if weights is None else self.of(weights)
        stand_ins = [slot.table[slot.attribute] for slot in slots]
        values: dict[int, Tensor] = {}  # By stand-in, which keeps ties.
        for slot, stand_in in zip(slots, stand_ins, strict=True):
            if id(stand_in) not in values:
                values[id(stand_in)] = _values(slot, stand_in)
        for slot, stand_in in zip(slots, stand_ins, strict=True):
            slot.table[slot.attribute] = values[id(stand_in)]
        try:
            yield
        finally:
            for slot, stand_in in zip(slots, stand_ins, strict=True):
                if slot.table[slot.attribute] is values[id(stand_in)]:
                    slot.table[slot.attribute] = stand_in
                else:
                    slot.keep(slot.table[slot.attribute])


def _values(slot: Slot, stand_in: Tensor) -> Tensor:
    if not stand_in.is_meta:
        return stand_in
    tensor = slot.store[slot.key].to(stand_in.dtype)
    return nn.Parameter(tensor, stand_in.requires_grad) if isinstance(stand_in, nn.Parameter) else tensor


def _slots(module: nn.Module) -> Iterator[Slot]:
    outer = getattr(module, "_hf_hook", None)
    for hook in getattr(outer, "hooks", [outer]):
        if not getattr(hook, "offload", False):
            continue
        for path, holder in module.named_modules() if hook.place_submodules else [("", module)]:
            for table in (_compat.parameters_of(holder), _compat.buffers_of(holder)):
                for attribute, tensor in table.items():
                    if isinstance(tensor, nn.Parameter) or (tensor is not None and tensor.is_meta):
                        yield Slot(table, attribute, hook.weights_map, f"{path}.{attribute}".lstrip("."))


def check_not_in_groups(model: nn.Module) -> None:
    """diffusers' groups keep copies of the weights, in pinned memory or in files, which nothing else can replace."""
    for module in model.modules():
        for hook in getattr(getattr(module, "_diffusers_hook", None), "hooks", {}).values():
            group = getattr(hook, "group", None)
            if getattr(group, "stream", None) is not None or getattr(group, "offload_to_disk_path", None):
                raise ValueError("group offloading holds copies of this model's weights; convert before you enable it")
