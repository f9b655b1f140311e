"""Finds the modules of a packed model that fused operators can run, and attaches those."""

from __future__ import annotations

from typing import Any

from torch import nn

from mxtensor import _compat
from mxtensor._compat import children_of
from mxtensor._runtime import experts
from mxtensor._runtime.attention import Attention
from mxtensor._runtime.base import ATTACHMENT, Attachment, Fusion, Unfused, attach
from mxtensor._runtime.experts import Experts
from mxtensor._runtime.mlp import Mlp
from mxtensor._runtime.norm import Norm
from mxtensor._tensor import BlockScaledTensor


def fuse(model: nn.Module) -> dict[str, str]:
    """Returns what each fused module is, by name."""
    fused = {}
    for path, parent in model.named_modules():
        if not any(isinstance(weight, BlockScaledTensor) for weight in parent.parameters()):
            continue
        if kind := _fuse_one(parent, [Experts] if experts.has_interface(parent) else [Attention, Mlp]):
            fused[path] = kind
            continue
        for name, child in parent.named_children():
            if not children_of(child) and (kind := _fuse_one(child, [Norm])):
                fused[f"{path}.{name}".lstrip(".")] = kind
    return fused


def _fuse_one(module: nn.Module, kinds: list[type[Fusion]]) -> str | None:
    # Probing runs a module's code, so it keeps to code that is known to have no side effects.
    if not type(module).__module__.startswith("transformers."):
        return None
    if not isinstance(vars(module).get(_compat.CALL_SLOT), Attachment | None):  # The user compiled it.
        return None
    for kind in kinds:
        if kind is Experts:
            if not experts.choose(module):
                return None
            # Fused or not, a pickle of it must register the implementation that its configuration now names.
            vars(module)[ATTACHMENT] = attach(module, kind.description)
        fusion = kind.recognize(module)
        if fusion is not None and _has_packed_weights(fusion, module):
            vars(module)[ATTACHMENT] = attach(module, kind.description)
            return kind.description
    return None


def _has_packed_weights(fusion: Any, module: nn.Module) -> bool:
    try:
        return isinstance(fusion, Norm) or bool(fusion.weights(module))
    except Unfused:
        return False
