"""`mxtensor.save`."""

import warnings

from torch import nn

from mxtensor import _compat
from mxtensor._checkpoint import kv_cache
from mxtensor._checkpoint.entries import Entry
from mxtensor._checkpoint.files.folders import CONFIG, Location
from mxtensor._checkpoint.files.target import Target
from mxtensor._checkpoint.planning import DEFAULT_SHARD_SIZE, Output, plan_output
from mxtensor._checkpoint.schemes.base import Layout
from mxtensor._checkpoint.servers import check_shared_scales, family_layout, layouts_for, server_named
from mxtensor._checkpoint.source import summarized
from mxtensor._checkpoint.writing import Run, check_loadable, in_first_fitting, write_output
from mxtensor._model.naming import ModelMap
from mxtensor._model.offload import Offload
from mxtensor._tensor import BlockScaledTensor


def save(
    model: nn.Module,
    folder: Location,
    to: str | None = None,
    *,
    server: str | None = None,
    shard_size: int | str = DEFAULT_SHARD_SIZE,
    overwrite: bool = False,
) -> None:
    """Writes a model's weights, packed ones byte for byte, and a transformers model's configuration too.

    Args:
        model: Any module.
        folder: Where to write. It must be new or empty, unless `overwrite` is set.
        to: The layout: "compressed-tensors", "modelopt", "gpt-oss", "comfyui", or "mxtensor", which holds any packed
            tensor. By default "compressed-tensors", or with a warning "mxtensor" if that cannot hold the model.
            For gpt-oss with only its experts packed, in MXFP4, the default is "gpt-oss".
        server: The program that is to serve the folder: "vllm", "sglang" or "llama.cpp". It picks the layout, what it
            cannot load is refused, and a warning says where it will compute differently.
        shard_size: The size at which a new file is started, in bytes or as text such as "2GB".
        overwrite: Replace the weights and configuration in the folder, and keep its tokenizer and other files.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"save takes an nn.Module, not {type(model).__name__}; for tensors use torch.save")
    model = _compat.uncompiled(model)  # torch.compile's wrapper would prefix every name.
    reader = server_named(server)
    layouts = layouts_for(to, reader)
    target = Target.at(folder, overwrite, keeps_side_files=True)
    target.check_free()
    with Offload(model).fetched():
        names = ModelMap(model)
    documents = names.host.documents()
    config = documents.pop(CONFIG, {})
    entries = _entries(names)
    cache = kv_cache.held(names, entries)
    if to is None and cache is None:
        layouts = family_layout(config, lambda layout: entries) + layouts

    def write(layout: Layout) -> Output:
        output = plan_output(entries, names, layout, config, shard_size, reader, cache)
        check_shared_scales(output.entries, reader)
        output.documents |= documents
        check_loadable(output, names, target)
        write_output(output, target, Run())
        return output

    output = in_first_fitting(layouts, write)
    for note in summarized([*output.notes, *(output.verdict.differences if reader else ())]):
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
