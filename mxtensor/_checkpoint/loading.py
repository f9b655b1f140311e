"""`mxtensor.load`: from disk straight to packed tensors."""

import re
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from mxtensor._checkpoint.entries import Form, canonical_parts
from mxtensor._checkpoint.files.folders import Location
from mxtensor._checkpoint.fitting import checked_loaders, fitted, listed, unused_tensors
from mxtensor._checkpoint.source import Checkpoint, open_checkpoint, summarized
from mxtensor._model.hosts.transformers import UnknownModel
from mxtensor._model.naming import ModelMap
from mxtensor._ops.library import check_float
from mxtensor._runtime.fuse import fuse
from mxtensor._tensor import BlockScaledTensor


def load(
    checkpoint: Location,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    *,
    model: nn.Module | None = None,
    keep_fp8: bool = False,
) -> Any:
    """The transformers model in a folder or on the Hub, with its packed weights still packed.

    No code from the checkpoint is run.

    Args:
        checkpoint: A folder, a Hub name or, with `model`, a file.
        dtype: That of dense weights and activations; by default the checkpoint's.
        device: Where the tensors go; by default the CPU, or where `model` has them.
        model: A module of your own to fill, which may be on the meta device.
        keep_fp8: Keep other tools' FP8 weights packed, with their activations' recipe, instead of decoding them.
    """
    if dtype is not None:
        check_float(dtype, "dtype")
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    source = open_checkpoint(checkpoint, keep_fp8)
    model = load_model(source, dtype, device, model)
    for note in summarized(source.notes):
        warnings.warn(f"{checkpoint}: {note}", stacklevel=2)
    return model


def load_model(
    source: Checkpoint, dtype: torch.dtype | None, device: torch.device | str | None, model: nn.Module | None = None
) -> Any:
    is_new = model is None
    try:
        model = source.skeleton(dtype) if model is None else model
    except UnknownModel as error:
        raise ValueError(f"{error}; build the model yourself, and call mxtensor.load(path, model=model)") from None
    names = ModelMap(model)
    with source.watch.unchanged():
        tensors = _read_tensors(source, names, None if is_new else dtype, device)
    # Nothing has changed so far, so a faulty checkpoint leaves the caller's model as it was.
    frozen = {name for name, tensor in tensors.items() if isinstance(tensor, BlockScaledTensor)}
    model.load_state_dict(tensors, strict=False, assign=True)
    for name in frozen:
        tensors[name].requires_grad_(False)
    names.host.finish_loading(tensors.values(), device)
    if is_new and model.can_generate():  # type: ignore[operator]
        model.generation_config = source.generation_config()
    if frozen and names.host.library == "transformers":
        from mxtensor._checkpoint.pretrained import attach_quantizer  # It imports transformers.

        attach_quantizer(model)
    fuse(model)
    return model.eval() if is_new else model


def _read_tensors(source: Checkpoint, names: ModelMap, dtype: torch.dtype | None, device: Any) -> dict[str, Tensor]:
    tensors = {}
    precise = names.host.kept_dtypes(dtype)
    for loader in checked_loaders(source, names, source.notes):
        for name, tensor in loader.read().items():
            wanted = names.tensors[name]
            own = dtype if dtype and wanted.is_floating_point() else wanted.dtype
            own = next((kept for pattern, kept in precise.items() if re.search(pattern.replace("*", ".*"), name)), own)
            tensor = fitted(name, tensor, wanted, own, device or ("cpu" if wanted.is_meta else wanted.device))
            tensors[name] = nn.Parameter(tensor, wanted.requires_grad) if isinstance(wanted, nn.Parameter) else tensor
    _restore_ties(tensors, names)
    if unused := unused_tensors(source, names):
        source.notes.append(f"{type(names.model).__name__} has no use for {listed(unused)}")
    return tensors


def _restore_ties(tensors: dict[str, Tensor], names: ModelMap) -> None:
    """Tied names share one tensor again, unless the checkpoint gives them different values."""
    ties: dict[int, list[str]] = {}
    for name, tensor in names.tensors.items():
        ties.setdefault(id(tensor), []).append(name)
    for tied in ties.values():
        first = next((tensors[name] for name in tied if name in tensors), None)
        for name in tied:
            if first is not None and (tensors.get(name, first) is first or _are_equal(tensors[name], first)):
                tensors[name] = first
            elif first is not None:
                getattr(names.model, "all_tied_weights_keys", {}).pop(name, None)


def _are_equal(left: Tensor, right: Tensor) -> bool:
    if Form.of(left) != Form.of(right):
        return False
    if isinstance(left, BlockScaledTensor) and isinstance(right, BlockScaledTensor):
        return all(map(torch.equal, canonical_parts(left).present(), canonical_parts(right).present()))
    return torch.equal(left, right)
