"""`mxtensor.save`."""

from __future__ import annotations

import json
import warnings
from typing import Any

from torch import nn

from mxtensor._checkpoint.entries import Entry, dtype_name
from mxtensor._checkpoint.files.folders import GENERATION_CONFIG, Location
from mxtensor._checkpoint.files.target import Target
from mxtensor._checkpoint.loading import summarized
from mxtensor._checkpoint.naming import ModelMap
from mxtensor._checkpoint.planning import DEFAULT_SHARD_SIZE, plan_output
from mxtensor._checkpoint.schemes import writable_layout
from mxtensor._checkpoint.skeleton import is_transformers_model
from mxtensor._checkpoint.writing import Run, check_loadable, write_output
from mxtensor._tensor import BlockScaledTensor


def save(
    model: nn.Module,
    folder: Location,
    to: str = "compressed-tensors",
    *,
    shard_size: int | str = DEFAULT_SHARD_SIZE,
    overwrite: bool = False,
) -> None:
    """Writes a model's weights, packed ones byte for byte, and a transformers model's configuration too.

    `to` is "compressed-tensors", "modelopt", "gpt-oss", or "mxtensor", which holds any packed tensor.
    `overwrite` replaces the weights and configuration in the folder, and keeps its tokenizer and other files.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"save takes an nn.Module, not {type(model).__name__}; for tensors use torch.save")
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper would prefix every name.
    layout = writable_layout(to)
    target = Target.at(folder, overwrite, keeps_side_files=True)
    target.check_free()
    names = ModelMap(model)
    output = plan_output(_entries(names), names, layout, _config(model), shard_size)
    if is_transformers_model(model) and model.can_generate():  # type: ignore[operator]
        output.documents[GENERATION_CONFIG] = json.loads(model.generation_config.to_json_string())  # type: ignore[union-attr,operator]
    check_loadable(output, names, target)
    write_output(output, target, Run())
    for note in summarized(output.notes):
        warnings.warn(f"{folder}: {note}", stacklevel=2)


def _entries(names: ModelMap) -> dict[str, Entry]:
    entries = {}
    for name, tensor in names.stored_tensors():
        if hasattr(tensor, "__tensor_flatten__") and not isinstance(tensor, BlockScaledTensor):
            raise TypeError(f"cannot save {name}, which is a {type(tensor).__name__}; make it a plain tensor first")
        entries[name] = Entry.of(tensor)
    if not entries:
        raise ValueError(f"this {type(names.model).__name__} has no tensors to save")
    return entries


def _config(model: Any) -> dict[str, Any]:
    if not is_transformers_model(model):
        return {}
    config = json.loads(model.config.to_json_string())
    config.pop("quantization_config", None)
    return config | {"architectures": [type(model).__name__], "dtype": dtype_name(model.dtype)}
