"""`mxtensor.load`: from disk straight to packed tensors."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from mxtensor._checkpoint import kv_cache
from mxtensor._checkpoint.consolidated import as_transformers
from mxtensor._checkpoint.entries import DTYPES_BY_NAME, Form, canonical_parts
from mxtensor._checkpoint.files.folders import Location, locate
from mxtensor._checkpoint.fitting import checked_loaders, fitted, listed, unused_tensors
from mxtensor._checkpoint.placement import DeviceMap, Placement, wanted_dtypes
from mxtensor._checkpoint.source import Checkpoint, open_checkpoint, summarized
from mxtensor._model.connection import connect
from mxtensor._model.hosts.transformers import UnknownModel, is_transformers_model
from mxtensor._model.naming import ModelMap
from mxtensor._ops.library import check_float
from mxtensor._runtime.fuse import fuse
from mxtensor._tensor import BlockScaledTensor


def load(
    checkpoint: Location,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    *,
    model: nn.Module | None = None,
    keep_fp8: bool = False,
    device_map: DeviceMap | None = None,
    attn_implementation: str | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> Any:
    """The transformers or diffusers model in a folder or on the Hub, with its packed weights still packed.

    No code from the checkpoint is run.

    Args:
        checkpoint: A folder, a Hub name or, with `model`, a file.
        dtype: That of dense weights and activations, or its name. "auto" is the checkpoint's, which is the default
            unless `model` is given.
        device: Where the tensors go; by default the CPU, or where `model` has them.
        model: A module of your own to fill, which may be on the meta device.
        keep_fp8: Keep other tools' FP8 weights packed, with their activations' recipe, instead of decoding them.
        device_map: In place of `device`, as for `from_pretrained`: "auto", "balanced", "balanced_low_0",
            "sequential", one device, or a mapping from modules to devices.
        attn_implementation: That of a transformers model, such as "eager" or "sdpa".
        revision: A branch, tag or commit of a model on the Hub.
        subfolder: The model's folder inside `checkpoint`, such as a pipeline's "transformer".
    """
    named = _checked_dtype(dtype)
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    if device is not None and device_map is not None:
        raise ValueError("device and device_map both say where the tensors go; give only one")
    source = open_checkpoint(locate(checkpoint, revision, subfolder), keep_fp8)
    if model is None or is_transformers_model(model):
        source = as_transformers(source)
    named = source.dtype if dtype == "auto" else named
    model = load_model(source, named, device if device_map is None else device_map, model, attn_implementation)
    for note in summarized(source.notes):
        warnings.warn(f"{checkpoint}: {note}", stacklevel=2)
    return model


def _checked_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype is None or dtype == "auto":
        return None
    if not isinstance(dtype, str):
        check_float(dtype, "dtype")
        return dtype
    named = getattr(torch, dtype.removeprefix("torch."), None)
    if named not in DTYPES_BY_NAME.values():
        raise ValueError(f"unknown dtype {dtype!r}; choose from auto, {', '.join(DTYPES_BY_NAME)}")
    return named


def load_model(
    source: Checkpoint,
    dtype: torch.dtype | None,
    devices: DeviceMap | None,
    model: nn.Module | None = None,
    attention: str | None = None,
) -> Any:
    is_new = model is None
    model = skeleton_to_fill(source, dtype, attention) if model is None else model
    names = ModelMap(model)
    is_transformers = names.host.library == "transformers"
    if attention is not None and not is_transformers:
        raise ValueError(
            f"attn_implementation is for transformers' models, unlike {type(model).__name__}; leave it out"
        )
    with source.watch.unchanged():
        tensors, placement = _read_tensors(source, names, None if is_new else dtype, devices)
    if attention is not None:
        model.set_attn_implementation(attention)  # type: ignore[operator]
    # Nothing has changed so far, so a faulty checkpoint leaves the caller's model as it was.
    frozen = {name for name, tensor in tensors.items() if isinstance(tensor, BlockScaledTensor)}
    model.load_state_dict(tensors, strict=False, assign=True)
    for name in frozen:
        tensors[name].requires_grad_(False)
    names.host.finish_loading(tensors.values(), placement.only_device)
    placement.dispatch(model)
    kv_cache.hold(source.cache, names, source.entries)
    if is_new and is_transformers and model.can_generate():  # type: ignore[operator]
        model.generation_config = source.generation_config()
    if frozen:
        connect(model)
    if frozen and is_transformers:
        from mxtensor._checkpoint.pretrained import attach_quantizer  # It imports transformers.

        attach_quantizer(model)
    fuse(model)
    return model.eval() if is_new else model


def skeleton_to_fill(source: Checkpoint, dtype: torch.dtype | None, attention: str | None) -> nn.Module:
    if attention is not None:  # Older models choose their attention's class as they are built.
        source = replace(source, config=source.config | {"attn_implementation": attention})
    try:
        return source.skeleton(dtype)
    except UnknownModel as error:
        raise ValueError(f"{error}; build the model yourself, and call mxtensor.load(path, model=model)") from None


def _read_tensors(
    source: Checkpoint, names: ModelMap, dtype: torch.dtype | None, devices: DeviceMap | None
) -> tuple[dict[str, Tensor], Placement]:
    tensors = {}
    loaders = checked_loaders(source, names, source.notes)
    dtypes = wanted_dtypes(names, dtype)
    placement = Placement.of(devices, names, loaders, dtypes)
    for loader in loaders:
        for name, tensor in loader.read().items():
            wanted = names.tensors[name]
            tensor = fitted(name, tensor, wanted, dtypes[name], placement.device_of(name, wanted))
            tensors[name] = nn.Parameter(tensor, wanted.requires_grad) if isinstance(wanted, nn.Parameter) else tensor
    restore_ties(tensors, names)
    if unused := unused_tensors(source, names):
        source.notes.append(f"{type(names.model).__name__} has no use for {listed(unused)}")
    return tensors, placement


def restore_ties(tensors: dict[str, Tensor], names: ModelMap) -> None:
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
