"""Finds a model's weights, and tells what each one is for."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from torch import Tensor, nn

from mxtensor._model import families
from mxtensor._model.exemptions import Exemption, Exemptions, Part
from mxtensor._model.hosts.transformers import is_transformers_model
from mxtensor._model.memory import release_file_pages
from mxtensor._model.products import calls_grouped_mm
from mxtensor._tensor import BlockScaledTensor
from mxtensor._tensor.copies import in_preferred_layout


class Role(Enum):
    """In order of caution: a tied weight takes the last role that any of its uses has."""

    LINEAR = "linear layer"
    EXPERTS = "experts"
    HEAD = "output head"
    EMBEDDING = "embedding"
    ROUTER = "MoE router"
    UNKNOWN = "not a weight of a known kind of layer"
    UNSUPPORTED = "its layer has no packed kernel"


# The roles that only a layer's place in the model tells.
PART_ROLES = {
    (Role.LINEAR, Part.HEAD): Role.HEAD,
    (Role.LINEAR, Part.ROUTER): Role.ROUTER,
    (Role.UNKNOWN, Part.ROUTER): Role.ROUTER,
}


class Use(NamedTuple):
    """One place in the model that holds a weight."""

    name: str
    module: nn.Module
    attribute: str
    role: Role
    axis: int  # The input axis, along which blocks run.
    exemption: Exemption | None = None
    in_transformers_model: bool = False

    @property
    def layer(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def scope(self) -> str:
        """The path of the part that it belongs to, such as a whole tower, or else of its own layer."""
        stands_alone = self.role in (Role.EMBEDDING, Role.UNKNOWN)
        if self.exemption is None or (stands_alone and self.exemption.part is not Part.ADAPTER):
            return self.layer
        return self.exemption.scope


@dataclass(frozen=True)
class Weight:
    """A parameter of two or more dimensions. It holds no reference to the tensor, which can so be freed."""

    uses: tuple[Use, ...]

    @property
    def name(self) -> str:
        return self.uses[0].name

    @property
    def role(self) -> Role:
        return max((use.role for use in self.uses), key=list(Role).index)

    @property
    def axis(self) -> int:
        return self.uses[0].axis

    @property
    def tensor(self) -> Tensor:
        return getattr(self.uses[0].module, self.uses[0].attribute)

    def replace(self, tensor: Tensor) -> None:
        """Puts one frozen parameter in every place, which keeps ties."""
        if isinstance(tensor, BlockScaledTensor):
            tensor = in_preferred_layout(tensor)
        parameter = nn.Parameter(tensor, requires_grad=False)
        release_file_pages(self.tensor)
        for use in self.uses:
            setattr(use.module, use.attribute, parameter)


def find_weights(model: nn.Module) -> list[Weight]:
    modules = dict(model.named_modules(remove_duplicate=False))
    exemptions = Exemptions(modules)
    hosted = {id(each) for module in modules.values() if is_transformers_model(module) for each in module.modules()}
    uses: dict[int, list[Use]] = {}
    for path, module in modules.items():
        for attribute, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
            if nn.parameter.is_lazy(tensor) or tensor.dim() < 2:
                continue
            name = f"{path}.{attribute}" if path else attribute
            role, axis = _classify(path, module, attribute, tensor)
            exemption = exemptions.of(name)
            role = PART_ROLES.get((role, exemption.part), role) if exemption else role
            use = Use(name, module, attribute, role, axis, exemption, id(module) in hosted)
            uses.setdefault(id(tensor), []).append(use)
    return [Weight(tuple(shared)) for shared in uses.values()]


def _classify(path: str, module: nn.Module, attribute: str, tensor: Tensor) -> tuple[Role, int]:
    last = tensor.dim() - 1
    if attribute == "weight" and tensor.dim() == 2:
        if isinstance(module, nn.Linear):
            return Role.LINEAR, 1
        if any(base.__name__ in families.INPUTS_FIRST_CLASSES for base in type(module).__mro__):
            return Role.LINEAR, 0
        if isinstance(module, nn.Embedding):
            return Role.EMBEDDING if module.max_norm is None else Role.UNSUPPORTED, 1
    if isinstance(module, nn.MultiheadAttention) and attribute.endswith("proj_weight"):
        return Role.LINEAR, 1
    if type(module).__module__.startswith("torch.nn.") and not isinstance(module, (nn.ParameterList, nn.ParameterDict)):
        if type(module) is not nn.Module:
            return Role.UNSUPPORTED, last
    if tensor.dim() == 3 and "bias" not in attribute and holds_experts(path, module, attribute):
        return Role.EXPERTS, 1 if _inputs_come_first(module, attribute, tensor) else 2
    return Role.UNKNOWN, last


def holds_experts(path: str, module: nn.Module, attribute: str) -> bool:
    """The module's attributes and its code are asked before its names."""
    words = f"{path.rpartition('.')[2]} {type(module).__name__} {attribute}"
    return hasattr(module, "is_transposed") or calls_grouped_mm(module) or bool(families.EXPERTS.search(words))


def _inputs_come_first(module: nn.Module, attribute: str, tensor: Tensor) -> bool:
    """Whether experts are (experts, in, out). A wrong guess costs speed, never correctness."""
    if hasattr(module, "is_transposed"):
        return bool(module.is_transposed)
    hidden = getattr(module, "hidden_size", getattr(module, "hidden_dim", None))
    hidden_axis = 2 if families.EXPERT_OUTPUT.search(attribute) else 1
    return tensor.shape[hidden_axis] == hidden != tensor.shape[3 - hidden_axis]
