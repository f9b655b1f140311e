"""Any module, whose checkpoint has the names of its `state_dict`, and a stand-in for one whose class is unknown."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mxtensor import _compat
from mxtensor._formats import FLOAT_DTYPES
from mxtensor._model import families
from mxtensor._model.places import Place


class Host:
    """A model, with the habits of the library that it comes from."""

    library: ClassVar[str | None] = None
    weights_stem: ClassVar[str] = "model"  # How the names of its weights files begin.

    def __init__(self, model: Any) -> None:
        self.model = model
        self.tensors: dict[str, Tensor] = model.state_dict(keep_vars=True)

    def place(self, name: str) -> Place | None:
        """Where the library's own loader would put a stored tensor, if anywhere."""
        return Place(name) if name in self.tensors else None

    def as_stored(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The model's tensors as its checkpoints name and arrange them."""
        return tensors

    def documents(self) -> dict[str, Any]:
        """The JSON files that describe the model, by name."""
        return {}

    def kept_dtypes(self, dtype: torch.dtype | None) -> Mapping[str, torch.dtype]:
        """Patterns of the tensors that keep a dtype of their own, when the others take `dtype`."""
        return {}

    def finish_loading(self, loaded: Iterable[Tensor], device: torch.device | str | None) -> None:
        """Sees to the tensors that no checkpoint holds."""
        for module in self.model.modules() if device is not None else ():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer if buffer.is_meta else buffer.to(device))


class Conv1D(nn.Module):
    """Stands in for GPT-2's layer of this name, whose weight is (in, out)."""


class Experts(nn.Module):
    """Stands in for a layer of a mixture of experts, whose 3-D weights are (experts, out, in)."""


def guess_skeleton(forms: Mapping[str, Any]) -> nn.Module:
    """A tree of modules with these tensors, whose kinds are guessed from the names, shapes and dtypes of `forms`."""
    matrices = {
        name.rpartition(".")[0]: form
        for name, form in forms.items()
        if name.rpartition(".")[2] == "weight" and len(form.shape) == 2 and form.dtype in FLOAT_DTYPES
    }
    # A bias shows which way an oblong weight lies, and square ones of the same name lie likewise.
    inputs_first = {
        path.rpartition(".")[2]
        for path, form in matrices.items()
        if f"{path}.bias" in forms and forms[f"{path}.bias"].shape == form.shape[1:] != form.shape[:1]
    }

    def module_at(path: str) -> nn.Module:
        leaf = path.rpartition(".")[2]
        if path not in matrices:
            return Experts() if families.STORED_EXPERTS.search(path) else nn.Module()
        if families.EMBEDDING.search(leaf):
            return nn.Embedding(1, 1, _weight=torch.empty(1, 1, device="meta"))
        return Conv1D() if leaf in inputs_first else nn.Linear(1, 1, bias=False, device="meta")

    root = module_at("")
    for name, form in forms.items():
        module, (*path, leaf) = root, name.split(".")
        for depth, child in enumerate(path, 1):  # The tables take names that attributes could not have.
            if child not in _compat.children_of(module):
                _compat.children_of(module)[child] = module_at(".".join(path[:depth]))
            module = _compat.children_of(module)[child]  # type: ignore[assignment]
        _compat.parameters_of(module)[leaf] = nn.Parameter(
            torch.empty(form.shape, dtype=form.dtype, device="meta"), False
        )
    return root
