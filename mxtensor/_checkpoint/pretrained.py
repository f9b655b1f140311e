"""The quantizer behind transformers' `from_pretrained` and `save_pretrained`. Importing this module registers it."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from mxtensor._checkpoint.entries import Form
from mxtensor._checkpoint.files.containers import read_weights
from mxtensor._checkpoint.fitting import Loader, fitted, loaders
from mxtensor._checkpoint.schemes.native import FIRST_VERSION, Native, check_version
from mxtensor._checkpoint.source import assemble, summarized
from mxtensor._checkpoint.streaming import Quantization
from mxtensor._extras import require
from mxtensor._formats import Format
from mxtensor._model.naming import ModelMap
from mxtensor._quantization.calibration.running import substituted
from mxtensor._quantization.choice import Filter, Formats
from mxtensor._quantization.convert import carry_out
from mxtensor._quantization.plan import Request, checked_method, plan
from mxtensor._quantization.scales import served_scales, unshared_notes
from mxtensor._runtime.fuse import fuse
from mxtensor._tensor import BlockScaledTensor

_quantizers = require("transformers.quantizers", "transformers")
_loading = require("transformers.core_model_loading", "transformers")
_configs = require("transformers.utils.quantization_config", "transformers")

_PLACEHOLDER = "mxtensor_packed"


@_quantizers.register_quantization_config(Native.method)
class MXTensorConfig(_configs.QuantizationConfigMixin):  # type: ignore[name-defined]
    """Packs weights as `from_pretrained` reads them. It takes the arguments of `mxtensor.convert` that need no data."""

    head: str | Format | None = None  # Older pickles lack it.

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
        self.quant_method = Native.method
        self.format, self.activations, self.method = format, activations, method
        self.include, self.exclude = include, exclude
        self.head = head

    def to_dict(self) -> dict[str, Any]:
        # The weights' files say what each one is, and which version it needs.
        return {"quant_method": self.quant_method, "version": FIRST_VERSION}

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **unused: Any) -> Any:
        check_version(config_dict.get("version", FIRST_VERSION), "this checkpoint")
        return (cls(), unused) if return_unused_kwargs else cls()


class _Divert(_loading.WeightRenaming):  # type: ignore[name-defined]
    """Hides the stored tensors of packed weights from transformers' own rules, under placeholder names."""

    def __init__(self, placeholders: Mapping[str, str]) -> None:
        super().__init__(_PLACEHOLDER, _PLACEHOLDER)
        self.placeholders = placeholders

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return self.placeholders.get(source_key, source_key), None


class _Fetch(_loading.WeightConverter):  # type: ignore[name-defined]
    """Answers a numbered placeholder with packed weights, which come from our own reader."""

    def __init__(self, target: Callable[[int], str], read: Callable[[str, Any], dict[str, Tensor]]) -> None:
        super().__init__(_PLACEHOLDER, _PLACEHOLDER, [_loading.Transpose()])  # It needs a step, which never runs.
        self.target, self.read = target, read

    def __deepcopy__(self, memo: Any) -> _Fetch:
        return _Fetch(self.target, self.read)

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        number = re.search(rf"{_PLACEHOLDER}_(\d+)", source_key)
        return (self.target(int(number[1])), _PLACEHOLDER) if number else (source_key, None)

    def convert(self, layer_name: str, **unused: Any) -> dict[str, Tensor]:
        # transformers has put the placeholder's tensor on the device that the weight belongs on.
        return self.read(layer_name, self.materialize_tensors()[_PLACEHOLDER][0].device)


@_quantizers.register_quantizer(Native.method)
class _Quantizer(_quantizers.HfQuantizer):  # type: ignore[name-defined]
    is_trainable = True  # Through adapters; the packed weights are frozen.
    is_compileable = True

    def __init__(self, quantization_config: MXTensorConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self._loaders: dict[str, Loader] | None = None

    def _request(self) -> Request:
        config = self.quantization_config
        method = checked_method(config.method)
        return Request(config.format, config.activations, config.include, config.exclude, method, config.head)

    def update_device_map(self, device_map: Any) -> Any:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError("packed weights cannot be offloaded to disk; map them to the CPU")
        return device_map

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **unused: Any) -> None:
        if not checkpoint_files:  # The caller passed a state_dict.
            return
        files = [Path(file) for file in checkpoint_files]
        checkpoint = assemble(files[0].parent, None, {file: read_weights(file) for file in files}, {}, {})
        entries = checkpoint.entries
        with _tied(model):
            names = ModelMap(model)
            if not self.pre_quantized:
                entries = Quantization(entries, names, self._request(), Native()).entries
        self._loaders = {
            name: loader
            for name, loader in loaders(entries, names, checkpoint.notes).items()
            if any(entry.form.format for entry in loader.entries)
        }
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), _PLACEHOLDER}

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        loader = (self._loaders or {}).get(param_name)
        format = loader and loader.entries[0].form.format
        return format.bits_per_value / 8 if format else param.element_size()

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> list[Any]:
        by_name = self._loaders
        if not by_name:
            return weight_conversions
        placeholders: dict[str, str] = {}
        for number, loader in enumerate(by_name.values()):
            *others, last = (name for entry in loader.entries for name in entry.stored)
            placeholders |= dict.fromkeys(others, _PLACEHOLDER) | {last: f"{_PLACEHOLDER}_{number}"}

        def read(name: str, device: Any) -> dict[str, Tensor]:
            made = {n: (tensor, model.get_parameter_or_buffer(n)) for n, tensor in by_name[name].read().items()}
            return {n: fitted(n, tensor, wanted, wanted.dtype, device) for n, (tensor, wanted) in made.items()}

        return [_Divert(placeholders), _Fetch(list(by_name).__getitem__, read), *weight_conversions]

    def _process_model_after_weight_loading(self, model: Any, **unused: Any) -> Any:
        if self._loaders is None and not self.pre_quantized:
            carry_out(model, plan(model, self._request()))
        self._loaders = None
        for parameter in model.parameters():
            if isinstance(parameter, BlockScaledTensor):
                parameter.requires_grad_(False)
        fuse(model)
        return model

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        for weight in ModelMap(model).weights.values():
            if isinstance(weight.tensor, BlockScaledTensor):
                weight.replace(weight.tensor.dequantize(dtype))
        return model

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        layout, tensors = Native(), dict(ModelMap(model).stored_tensors())
        stored: dict[str, Tensor] = {}
        for name, tensor in tensors.items():
            stored |= dict(layout.encode(name, tensor)) if isinstance(tensor, BlockScaledTensor) else {name: tensor}
        scales = {name: served_scales(q) for name, q in tensors.items() if isinstance(q, BlockScaledTensor)}
        for note in summarized(unshared_notes(scales)):
            warnings.warn(note, stacklevel=3)
        model._weight_conversions = []  # The names are those of a checkpoint already.
        return stored, layout.metadata({name: Form.of(tensor) for name, tensor in tensors.items()})


# Pickles know both classes by their public module.
MXTensorConfig.__module__ = _Quantizer.__module__ = "mxtensor.integrations.transformers"


def _tied(model: Any) -> Any:
    """transformers ties weights only after loading them, but the plan must see the ties as `convert` would."""
    weights = ModelMap(model).weights
    ties = [pair for pair in model.all_tied_weights_keys.items() if weights.keys() >= set(pair)]
    return substituted((weights[alias], weights[source].tensor) for alias, source in ties)


def attach_quantizer(model: Any) -> None:
    """Makes `save_pretrained` work on a model that was packed some other way."""
    model.config.quantization_config = MXTensorConfig()
    model.hf_quantizer = _Quantizer(model.config.quantization_config)
