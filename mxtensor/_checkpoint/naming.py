"""Relates the names in a checkpoint to a model's own. transformers renames, joins and splits tensors as it loads."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from mxtensor._checkpoint.entries import Entry, Form
from mxtensor._checkpoint.skeleton import is_transformers_model
from mxtensor._extras import require
from mxtensor._model.weights import Role, Weight, find_weights

ONE_EXPERT = re.compile(r"(?P<block>.*\.|)(?P<expert>\d+)\.((?P<layer>[^.]+)\.)?(?P<kind>weight|bias)")
# The parameter that holds each of an expert's layers, with the layer's place in it and how many it holds.
EXPERT_LAYERS = {
    **dict.fromkeys(("gate_proj", "w1"), ("gate_up_proj", 0, 2)),
    **dict.fromkeys(("up_proj", "w3"), ("gate_up_proj", 1, 2)),
    "w2": ("down_proj", 0, 1),
}
# Conversions after which a weight's inputs still run along the same axis.
KEEP_AXES = {"Chunk", "Split", "Concatenate", "Interleave", "PermuteForRope"}


class Slab(NamedTuple):
    """One layer of one expert, in a parameter that stacks them all."""

    expert: int
    part: int
    parts: int
    transposed: bool = False
    interleaved: bool = False

    def of(self, stack: Tensor) -> Tensor:
        """A view of it."""
        rows = stack[self.expert].t() if self.transposed else stack[self.expert]
        size = rows.shape[0] // self.parts
        return rows[self.part :: self.parts] if self.interleaved else rows[self.part * size : (self.part + 1) * size]

    def form(self, stack: Form) -> Form:
        stack = stack.transposed() if self.transposed else stack
        return stack._replace(shape=(stack.shape[1] // self.parts, *stack.shape[2:]), axis=max(stack.axis - 1, 0))

    def stacked(self, form: Form, experts: int) -> Form:
        shape = experts, form.shape[0] * self.parts, *form.shape[1:]
        stack = form._replace(shape=shape, axis=form.axis + 1 if form.format else 0)
        return stack.transposed() if self.transposed else stack


class Place(NamedTuple):
    """Where a stored tensor goes in the model."""

    name: str
    slab: Slab | None = None
    converter: Any = None  # A transformers conversion that it must pass through,
    pattern: str | None = None  # and which of that one's inputs it is.


class ModelMap:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.tensors: dict[str, Tensor] = model.state_dict(keep_vars=True)
        self.weights: dict[str, Weight] = {use.name: weight for weight in find_weights(model) for use in weight.uses}
        self._places: dict[str, Place | None] = {}
        self._renamings: list[Any] = []
        self._converters: list[Any] = []
        self._loading = None
        if is_transformers_model(model):
            self._loading = require("transformers.core_model_loading", "transformers")
            for rule in require("transformers.conversion_mapping", "transformers").get_model_conversion_mapping(model):
                (self._converters if isinstance(rule, self._loading.WeightConverter) else self._renamings).append(rule)

    def place(self, name: str) -> Place | None:
        """None for a tensor that the model does not know."""
        if name not in self._places:
            self._places[name] = self._renamed(name) or self._as_one_expert(name)
        return self._places[name]

    def weight(self, name: str) -> Weight | None:
        place = self.place(name)
        return place and self.weights.get(place.name)

    def is_foreign(self, name: str) -> bool:
        """Whether transformers' own loader would find no place for a tensor."""
        return self._loading is not None and self._renamed(name) is None

    def _renamed(self, name: str) -> Place | None:
        if self._loading is None:
            return Place(name) if name in self.tensors else None
        for rules in ((self._renamings, self._converters), ([], [])):
            renamed, pattern = self._loading.rename_source_key(name, *rules, self.model.base_model_prefix, self.tensors)
            if renamed not in self.tensors:
                continue
            if pattern is None:
                return Place(renamed)
            converter = next(rule for rule in reversed(self._converters) if pattern in rule.source_patterns)
            steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
            one = ONE_EXPERT.fullmatch(name)
            if one and steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
                sources = converter.source_patterns
                return Place(renamed, Slab(int(one["expert"]), sources.index(pattern), len(sources)))
            return Place(renamed, None, converter, pattern)
        return None

    def _as_one_expert(self, name: str) -> Place | None:
        """Layouts of linear layers split experts, even those of models that were never stored that way."""
        one = ONE_EXPERT.fullmatch(name)
        if one is None:
            return None
        layer = one["layer"] or "weight"
        for leaf, part, parts in ((layer, 0, 1), EXPERT_LAYERS.get(layer, (layer, 0, 1))):
            stack = self._renamed(one["block"] + leaf)
            if stack and self.holds_experts(stack.name):
                slab = self.slab(stack.name, int(one["expert"]), part, parts)
                if one["kind"] == "weight":
                    return Place(stack.name, slab)
                if f"{stack.name}_bias" in self.tensors:
                    return Place(f"{stack.name}_bias", slab._replace(transposed=False))
        return None

    def holds_experts(self, name: str) -> bool:
        return name in self.weights and self.weights[name].role is Role.EXPERTS

    def slab(self, name: str, expert: int, part: int, parts: int) -> Slab:
        weight = self.weights[name]
        return Slab(expert, part, parts, weight.axis == 1, not getattr(weight.uses[0].module, "is_concatenated", True))

    def input_axis(self, name: str, form: Form) -> int | None:
        """The axis of a stored weight that its inputs run along, if that can be told."""
        place, weight = self.place(name), self.weight(name)
        if place is None or weight is None:
            return None
        axis = weight.axis
        if place.slab is not None:
            return 1 if place.slab.transposed else axis - 1
        for step in reversed(place.converter.operations if place.converter else []):
            kind = type(step).__name__
            if kind == "Transpose":
                if not (step.check_dims and form.shape == weight.tensor.shape):
                    axis = {step.dim0: step.dim1, step.dim1: step.dim0}.get(axis, axis)
            elif kind in ("MergeModulelist", "ErnieFuseAndSplitTextVisionExperts"):
                axis -= 1
            elif kind not in KEEP_AXES:
                return None
        return axis if 0 <= axis < len(form.shape) else None

    def oriented(self, entries: Mapping[str, Entry]) -> dict[str, Entry]:
        """Turns weights that a layout stored as (out, in) the way that the model has them."""
        return {
            name: entry.transposed()
            if entry.form.format and self.input_axis(name, entry.form) == entry.form.axis - 1
            else entry
            for name, entry in entries.items()
        }

    def stored_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The model's tensors under the names that its checkpoints use, with tied ones only once."""
        skipped = set(getattr(self.model, "_keys_to_ignore_on_save", None) or ())
        aliases = getattr(self.model, "all_tied_weights_keys", {})
        unique: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in sorted(self.tensors.items(), key=lambda item: item[0] in aliases):
            if not isinstance(tensor, Tensor) or tensor.is_sparse:
                raise TypeError(f"cannot save {name}, since safetensors holds only dense tensors; use torch.save")
            if tensor.is_meta:
                raise ValueError(f"{name} is on the meta device, so it has no values; load the whole model first")
            if name not in skipped:
                unique.setdefault(id(tensor), (name, tensor))
        tensors = {name: tensor.detach() for name, tensor in unique.values()}
        if self._loading is not None:
            twin = copy.copy(self.model)
            twin._weight_conversions = None  # type: ignore[assignment]  # Undo all of the class's conversions.
            tensors = self._loading.revert_weight_conversion(twin, tensors)
        return iter(tensors.items())
