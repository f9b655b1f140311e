"""Relates the names in a checkpoint to a model's own."""

from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from mxtensor._model.families import EXPERT_LAYERS, FLATTENED_TOWER, FLATTENED_TOWER_CLASSES
from mxtensor._model.hosts import host_of
from mxtensor._model.places import ONE_EXPERT, Place, Slab
from mxtensor._model.weights import Role, Weight, find_weights


class ModelMap:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.host = host_of(model)
        self.tensors = self.host.tensors
        self.weights: dict[str, Weight] = {use.name: weight for weight in find_weights(model) for use in weight.uses}
        self._places: dict[str, Place | None] = {}

    def place(self, name: str) -> Place | None:
        """None for a tensor that the model does not know."""
        if name not in self._places:
            self._places[name] = self.host.place(name) or self._as_one_expert(name)
        return self._places[name]

    def weight(self, name: str) -> Weight | None:
        place = self.place(name)
        return place and self.weights.get(place.name)

    def is_foreign(self, name: str) -> bool:
        """Whether the model's library has a loader, which would find no place for a tensor."""
        return self.host.library is not None and self.host.place(name) is None

    def _as_one_expert(self, name: str) -> Place | None:
        """Layouts of linear layers split experts, even those of models that were never stored that way."""
        one = ONE_EXPERT.fullmatch(name)
        if one is None:
            return None
        layer = one["layer"] or "weight"
        known = [(leaf, layers) for leaf, spellings in EXPERT_LAYERS.items() for layers in spellings if layer in layers]
        for leaf, layers in [(layer, (layer,)), *known]:
            stack = self.host.place(one["block"] + leaf)
            if stack and self.holds_experts(stack.name):
                slab = self.slab(stack.name, int(one["expert"]), layers.index(layer), len(layers))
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

    def expert_layers(self, stored: str, own: str) -> tuple[str, tuple[str, ...]]:
        """For a stack's stored name and the model's own: the module that holds its experts, and the layers of each."""
        block, _, leaf = own.rpartition(".")
        if stored.rpartition(".")[2] == leaf:
            block = stored.rpartition(".")[0]
        usual, *others = EXPERT_LAYERS.get(leaf, [("" if leaf == "weight" else leaf,)])
        # Servers read the names of the model's own checkpoints, or the usual ones where those stack their experts.
        native = (layers for layers in others if self.host.library and self.host.place(f"{block}.0.{layers[0]}.weight"))
        return block, next(native, usual)

    def served_name(self, name: str) -> str:
        """The name that servers know a stored tensor by, where checkpoints have more than one for it."""
        return self._served_expert(self._served_tower(name))

    def _served_tower(self, name: str) -> str:
        """transformers 5 took the `vision_model` out of CLIP's and SigLIP's towers, and still reads it."""
        place = self.place(name)
        own = place and FLATTENED_TOWER.match(place.name)
        if not own or type(self.model.get_submodule(own[0].rstrip("."))).__name__ not in FLATTENED_TOWER_CLASSES:
            return name
        older = FLATTENED_TOWER.sub(r"\g<0>vision_model.", name)
        return older if self.host.place(older) == place else name

    def _served_expert(self, name: str) -> str:
        """Release 0.1.0 gave Granite's experts the names of Mixtral's, under which servers skip them."""
        one = ONE_EXPERT.fullmatch(name)
        place = self.place(name)
        if one is None or place is None or place.slab is None or not self.is_foreign(name):
            return name
        usual, *others = EXPERT_LAYERS.get(place.name.rpartition(".")[2], [()])
        if not any(one["layer"] in layers for layers in others):
            return name
        return f"{one['block']}{one['expert']}.{usual[place.slab.part]}.{one['kind']}"

    def input_axis(self, name: str, shape: Sequence[int]) -> int | None:
        """The axis of a stored weight that its inputs run along, if that can be told."""
        place, weight = self.place(name), self.weight(name)
        if place is None or weight is None:
            return None
        if place.slab is not None:
            return 1 if place.slab.transposed else weight.axis - 1
        axis = (
            place.converter.stored_axis(weight.axis, shape == weight.tensor.shape) if place.converter else weight.axis
        )
        return axis if axis is not None and 0 <= axis < len(shape) else None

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
        return iter(self.host.as_stored({name: tensor.detach() for name, tensor in unique.values()}).items())
