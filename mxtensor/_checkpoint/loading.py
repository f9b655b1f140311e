"""`mxtensor.load`: from disk straight to packed tensors."""

from __future__ import annotations

import copy
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mxtensor._checkpoint.containers import read_json
from mxtensor._checkpoint.entries import Entry, Form, canonical_parts, with_dtype
from mxtensor._checkpoint.experts import join_experts
from mxtensor._checkpoint.folders import Location
from mxtensor._checkpoint.naming import ModelMap
from mxtensor._checkpoint.skeleton import UnknownModel, build_skeleton, is_transformers_model
from mxtensor._checkpoint.source import Checkpoint, open_checkpoint
from mxtensor._extras import require
from mxtensor._ops.library import check_float
from mxtensor._tensor import BlockScaledTensor
from mxtensor._tensor.copies import in_preferred_layout

# Older checkpoints hold buffers that models now compute.
OBSOLETE = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$", r"\.(k|v|q|prob)_scale$", r"\.attn\.(masked_)?bias$")


class Loader(NamedTuple):
    """Some of a checkpoint's entries, and a function that makes the model's tensors from them."""

    entries: list[Entry]
    read: Callable[[], dict[str, Tensor]]


def load(
    checkpoint: Location,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    *,
    model: nn.Module | None = None,
) -> Any:
    """The transformers model in a folder or on the Hub, with its packed weights still packed.

    Pass `model` to fill a module of your own, which may be on the meta device, from a folder or a file.
    `dtype` is that of dense weights and activations. No code from the checkpoint is run.
    """
    if dtype is not None:
        check_float(dtype, "dtype")
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    source = open_checkpoint(checkpoint)
    model = load_model(source, dtype, device, model)
    for note in summarized(source.notes):
        warnings.warn(f"{checkpoint}: {note}", stacklevel=2)
    return model


def summarized(notes: list[str]) -> list[str]:
    return notes if len(notes) <= 6 else [*notes[:5], f"and {len(notes) - 5} more notes"]


def load_model(
    source: Checkpoint, dtype: torch.dtype | None, device: torch.device | str | None, model: nn.Module | None = None
) -> Any:
    is_new = model is None
    try:
        model = build_skeleton(source, dtype) if model is None else model
    except UnknownModel as error:
        raise ValueError(f"{error}; build the model yourself, and call mxtensor.load(path, model=model)") from None
    names = ModelMap(model)
    tensors = _read_tensors(source, names, None if is_new else dtype, device)
    # Nothing has changed so far, so a faulty checkpoint leaves the caller's model as it was.
    frozen = {name for name, tensor in tensors.items() if isinstance(tensor, BlockScaledTensor)}
    model.load_state_dict(tensors, strict=False, assign=True)
    for name in frozen:
        tensors[name].requires_grad_(False)
    if is_transformers_model(model):
        _finish(model, tensors.values(), torch.device(device or "cpu"))
        if is_new and model.can_generate():  # type: ignore[operator]
            model.generation_config = generation_config(source)
        if frozen:
            require("mxtensor.integrations.transformers", "transformers")._attach_quantizer(model)
    if device is not None:
        for module in model.modules():  # Buffers that no checkpoint holds.
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer if buffer.is_meta else buffer.to(device))
    return model.eval() if is_new else model


def source_entries(source: Checkpoint, names: ModelMap) -> dict[str, Entry]:
    return names.oriented(source.entries) if source.layout.inputs_last else source.entries


def loaders(entries: Mapping[str, Entry], names: ModelMap, notes: list[str]) -> dict[str, Loader]:
    """How to make each of the model's tensors that the entries hold, by the first name of those made together."""
    groups: dict[str, dict[str, Entry]] = {}
    for name, entry in join_experts(entries, names, notes).items():
        is_stack = name not in entries
        place = names.place(name)
        if is_stack or place is not None:
            groups.setdefault(name if is_stack or place is None else place.name, {})[name] = entry

    def read(target: str, members: dict[str, Entry]) -> dict[str, Tensor]:
        places = {name: place for name in members if name in entries and (place := names.place(name))}
        converter = copy.deepcopy(next((place.converter for place in places.values()), None))
        if converter is None:
            if len(members) > 1:
                raise ValueError(f"the checkpoint holds {target} twice, as {' and '.join(members)}; remove one")
            return {target: next(iter(members.values())).read()}
        for name, entry in members.items():
            converter.add_tensor(target, name, places[name].pattern, entry.read())
        made = converter.convert(target, model=names.model, config=names.model.config)
        made = {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}
        if any(entry.form.format for entry in members.values()) and not all(Form.of(t).format for t in made.values()):
            notes.append(f"{target} is decoded to a dense tensor, since transformers rearranges it across its blocks")
        return made

    return {name: Loader(list(members.values()), partial(read, name, members)) for name, members in groups.items()}


def fitted(name: str, tensor: Tensor, wanted: Tensor, dtype: torch.dtype, device: Any) -> Tensor:
    """A tensor from a checkpoint, ready to take the place of `wanted`."""
    if tensor.shape != wanted.shape:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)} in the checkpoint, but the model needs {tuple(wanted.shape)}; "
            "check that config.json, or the model, belongs to these weights"
        )
    if wanted.is_floating_point() and not tensor.is_floating_point():
        raise ValueError(f"{name} is stored as {tensor.dtype} with no scales; start from the original model")
    tensor = with_dtype(tensor, dtype).to(device)
    return in_preferred_layout(tensor) if isinstance(tensor, BlockScaledTensor) else tensor


def _read_tensors(source: Checkpoint, names: ModelMap, dtype: torch.dtype | None, device: Any) -> dict[str, Tensor]:
    model, entries, tensors = names.model, source_entries(source, names), {}
    precise = model._get_dtype_plan(dtype or model.dtype) if is_transformers_model(model) else {}  # type: ignore[operator]
    for loader in loaders(entries, names, source.notes).values():
        for name, tensor in loader.read().items():
            wanted = names.tensors[name]
            own = dtype if dtype and wanted.is_floating_point() else wanted.dtype
            own = next((kept for pattern, kept in precise.items() if re.search(pattern.replace("*", ".*"), name)), own)
            tensor = fitted(name, tensor, wanted, own, device or ("cpu" if wanted.is_meta else wanted.device))
            tensors[name] = nn.Parameter(tensor, wanted.requires_grad) if isinstance(wanted, nn.Parameter) else tensor
    _restore_ties(tensors, names)
    missing = _unexcused(names.tensors.keys() - tensors.keys(), getattr(model, "_keys_to_ignore_on_load_missing", None))
    if missing:
        raise ValueError(
            f"{source.path} lacks {_listed(missing)}, which the model needs; check that the two belong together"
        )
    excused = [*OBSOLETE, *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
    if unused := _unexcused([name for name in entries if names.place(name) is None], excused):
        source.notes.append(f"{type(model).__name__} has no use for {_listed(unused)}")
    return tensors


def _unexcused(names: Iterable[str], patterns: Iterable[str] | None) -> list[str]:
    return sorted(name for name in names if not any(re.search(pattern, name) for pattern in patterns or ()))


def _listed(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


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


def _finish(model: Any, loaded: Iterable[Tensor], device: torch.device) -> None:
    """Has transformers compute what checkpoints do not hold, such as rotary frequencies."""
    for tensor in loaded:
        tensor._is_hf_initialized = True  # type: ignore[attr-defined]
    pending = False
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if tensor is not None and tensor.is_meta:
                    blank = torch.empty_like(tensor, device=device)
                    table[name] = nn.Parameter(blank, tensor.requires_grad) if table is module._parameters else blank
                    pending = True
    if pending:
        model.initialize_weights()


def generation_config(source: Checkpoint) -> Any:
    settings = require("transformers", "transformers").GenerationConfig
    if source.folder is not None and (source.folder / "generation_config.json").exists():
        return settings.from_dict(read_json(source.folder / "generation_config.json"))
    return settings.from_model_config(copy.deepcopy(source.config))
