"""What the quantizers for transformers and diffusers share. Their loaders read dense tensors, and ours the rest."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mxtensor._checkpoint.entries import Form
from mxtensor._checkpoint.files.containers import read_weights
from mxtensor._checkpoint.fitting import Loader, loaders, source_entries
from mxtensor._checkpoint.schemes.native import FIRST_VERSION, WITH_CACHE, Native, check_version
from mxtensor._checkpoint.servers import MARK
from mxtensor._checkpoint.source import Checkpoint, assemble, summarized
from mxtensor._checkpoint.streaming import Quantization
from mxtensor._formats import Format
from mxtensor._model.naming import ModelMap
from mxtensor._model.weights import find_weights
from mxtensor._quantization.choice import Filter, Formats
from mxtensor._quantization.plan import Request, checked_method
from mxtensor._quantization.scales import served_scales, unshared_notes
from mxtensor._tensor import BlockScaledTensor


class Choices:
    """The body of each library's `MXTensorConfig`."""

    quant_method: Any = Native.method
    head: str | Format | None = None  # Older pickles lack it.
    stored_settings: Mapping[str, Any] = {}  # Those of an export of ours that its files do not hold, while it loads.
    has_cache = False  # Whether it is being saved with a KV cache's scales.

    def __init__(
        self,
        format: Formats = "nvfp4",
        activations: Formats | None = None,
        include: Filter = None,
        exclude: Filter = None,
        method: str | None = None,
        head: str | Format | None = None,
    ) -> None:
        for given in (format, activations, head):
            if given is not None and not isinstance(given, Mapping):
                Format.named(given)
        self.quant_method = type(self).quant_method  # The libraries list a config's `vars`.
        self.format = format
        self.activations = activations
        self.include = include
        self.exclude = exclude
        self.method = method
        self.head = head

    def _request(self) -> Request:
        method = checked_method(self.method)
        return Request(self.format, self.activations, self.include, self.exclude, method, self.head)

    def to_dict(self) -> dict[str, Any]:
        # The weights' files say what each one is, and which version it needs.
        return dict(WITH_CACHE) if self.has_cache else {"quant_method": Native.method, "version": FIRST_VERSION}

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **unused: Any) -> Any:
        config = cls()
        if is_marked(config_dict):
            check_version(config_dict[MARK], "this checkpoint")
            config.stored_settings = config_dict
        else:
            check_version(config_dict.get("version", FIRST_VERSION), "this checkpoint")
            if config_dict.get("kv_cache"):
                config.stored_settings = config_dict
        return (config, unused) if return_unused_kwargs else config


def is_marked(settings: object) -> bool:
    """Whether a `quantization_config` is that of an export of ours, in another tool's layout."""
    return isinstance(settings, dict) and MARK in settings


def open_files(files: Iterable[Any], choices: Choices) -> Checkpoint:
    paths = [Path(file) for file in files]
    settings = dict(vars(choices).pop("stored_settings", {}))
    return assemble(paths[0].parent, None, {path: read_weights(path) for path in paths}, {}, settings)


def our_loaders(source: Checkpoint, names: ModelMap, request: Request | None) -> dict[str, Loader]:
    """For the tensors that the library cannot make: those that are packed, or are to be, and their like."""
    entries = source_entries(source, names)
    if request is not None:
        entries = Quantization(entries, names, request, Native()).entries
    # A layout of linear layers splits the biases of experts too.
    foreign = {stored for name, entry in entries.items() if names.is_foreign(name) for stored in entry.stored}
    return {
        name: loader
        for name, loader in loaders(entries, names, source.notes).items()
        if any(entry.form.format or foreign.intersection(entry.stored) for entry in loader.entries)
    }


def warn_of(notes: list[str]) -> None:
    for note in summarized(notes):
        warnings.warn(note, stacklevel=4)


def any_packed(tensors: Iterable[object]) -> bool:
    return any(isinstance(tensor, BlockScaledTensor) for tensor in tensors)


def encoded(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata of a file in the mxtensor layout."""
    layout = Native()
    stored: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        stored |= dict(layout.encode(name, tensor)) if isinstance(tensor, BlockScaledTensor) else {name: tensor}
    warn_of(unshared_notes({name: served_scales(q) for name, q in tensors.items() if isinstance(q, BlockScaledTensor)}))
    return stored, layout.metadata({name: Form.of(t) for name, t in tensors.items() if isinstance(t, Tensor)})


def dequantize_weights(model: nn.Module, dtype: Any = None) -> nn.Module:
    for weight in find_weights(model):
        if isinstance(weight.tensor, BlockScaledTensor):
            weight.replace(weight.tensor.dequantize(dtype))
    return model


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Wraps a library's function, where it has no extension point. The wrapper is given the original first."""

    def install(wrapper: Callable[..., Any]) -> Callable[..., Any]:
        original = getattr(owner, name)
        setattr(owner, name, wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))
        return wrapper

    return install


@contextmanager
def with_attributes(owner: object, **values: object) -> Iterator[None]:
    before = {name: value for name, value in vars(owner).items() if name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(owner)[name]
        vars(owner).update(before)


def packed_footprint(original: Callable[..., int], model: nn.Module, return_buffers: bool = True) -> int:
    """For `get_memory_footprint`, which multiplies a number of values by the size of their dtype."""
    tensors = [*model.parameters(), *(model.buffers() if return_buffers else ())]
    saved = sum(q.numel() * q.element_size() - q.nbytes for q in tensors if isinstance(q, BlockScaledTensor))
    return original(model, return_buffers) - saved
