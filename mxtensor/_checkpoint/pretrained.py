"""The quantizer behind transformers' `from_pretrained` and `save_pretrained`. Importing this module registers it."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mxtensor._checkpoint import bridge, kv_cache
from mxtensor._checkpoint.fitting import Loader, fitted
from mxtensor._checkpoint.placement import check_not_on_disk, wanted_dtypes
from mxtensor._checkpoint.schemes.native import Native
from mxtensor._extras import require
from mxtensor._model.naming import ModelMap
from mxtensor._model.offload import Offload
from mxtensor._quantization.calibration.running import substituted
from mxtensor._quantization.convert import carry_out
from mxtensor._quantization.plan import plan
from mxtensor._runtime.fuse import fuse
from mxtensor._tensor import BlockScaledTensor

_loading = require("transformers.core_model_loading", "transformers")
_quantizers = require("transformers.quantizers", "transformers")
_configs = require("transformers.utils.quantization_config", "transformers")
_modeling = require("transformers.modeling_utils", "transformers")

_PLACEHOLDER = "mxtensor_packed"


@_quantizers.register_quantization_config(Native.method)
class MXTensorConfig(bridge.Choices, _configs.QuantizationConfigMixin):  # type: ignore[name-defined]
    """Packs weights as `from_pretrained` reads them. It takes the arguments of `mxtensor.convert` that need no data."""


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
    is_qat_trainable = False  # Until `training.convert` thaws them.
    is_compileable = True

    # These hold something only while a model loads, or is saved.
    _loaders: dict[str, Loader] | None = None
    _wanted: Mapping[str, Tensor] = {}
    _notes: Sequence[str] = ()
    _to_save: Mapping[str, Tensor] | None = None

    def validate_environment(self, *args: Any, device_map: Any = None, **unused: Any) -> None:
        check_not_on_disk(device_map)

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **unused: Any) -> None:
        if not checkpoint_files:  # The caller passed a state_dict.
            return
        source = bridge.open_files(checkpoint_files, self.quantization_config)
        with _tied(model):
            names = ModelMap(model)
            request = None if self.pre_quantized else self.quantization_config._request()
            self._loaders = bridge.our_loaders(source, names, request)
        dtypes = wanted_dtypes(names, None)
        self._wanted = {name: torch.empty(t.shape, dtype=dtypes[name], device="meta") for name, t in _tensors(names)}
        self._notes = source.notes
        ours = {_PLACEHOLDER} if source.cache is None else {_PLACEHOLDER, kv_cache.LOOSE_SCALE.pattern}
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ours}
        if self.pre_quantized:
            kv_cache.hold(source.cache, names, source.entries)

    def get_new_dtype(self, converter: Any, param: Any, dtype: Any) -> Any:
        """Nothing reads a placeholder's values, so they need no cast."""
        return None if isinstance(converter, _Fetch) else super().get_new_dtype(converter, param, dtype)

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
            # transformers takes back the renaming of one of the model's own names, unless it leads to another.
            stored = (name for entry in loader.entries for name in entry.stored)
            *others, last = sorted(stored, key=self._wanted.__contains__)
            placeholders |= dict.fromkeys(others, _PLACEHOLDER) | {last: f"{_PLACEHOLDER}_{number}"}

        def read(name: str, device: Any) -> dict[str, Tensor]:
            made = by_name[name].read()
            return {n: fitted(n, tensor, self._wanted[n], self._wanted[n].dtype, device) for n, tensor in made.items()}

        return [_Divert(placeholders), _Fetch(list(by_name).__getitem__, read), *weight_conversions]

    def _process_model_after_weight_loading(self, model: Any, **unused: Any) -> Any:
        if self._loaders is None and not self.pre_quantized:
            carry_out(model, plan(model, self.quantization_config._request()))
        for name, parameter in model.named_parameters():
            if isinstance(parameter, BlockScaledTensor):
                parameter.requires_grad_(False)
            elif name in self._wanted and parameter.dtype != self._wanted[name].dtype:
                # transformers 5.17 leaves a tensor of a quantized checkpoint in its stored dtype, if it renames it.
                parameter.data = parameter.data.to(self._wanted[name].dtype)
        bridge.warn_of(list(self._notes))
        self._notes = ()
        self._loaders = None
        self._wanted = {}
        fuse(model)
        return model

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        return bridge.dequantize_weights(model, dtype)

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Mapping[str, Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapter is saved.
            return self._to_save, {}
        with Offload(model).fetched():
            names = ModelMap(model)
        if self._to_save is not None:
            names.tensors = {name: _own(names, name, tensor) for name, tensor in self._to_save.items()}
        tensors = dict(names.stored_tensors())
        scales = Native().cache_entries(kv_cache.held(names, tensors) or {})
        return bridge.encoded(tensors | {name: entry.read() for name, entry in scales.items()})


# Pickles know both classes by their public module.
MXTensorConfig.__module__ = _Quantizer.__module__ = "mxtensor.integrations.transformers"


def _tensors(names: ModelMap) -> list[tuple[str, Tensor]]:
    return [(name, tensor) for name, tensor in names.tensors.items() if isinstance(tensor, Tensor)]


def _own(names: ModelMap, name: str, tensor: Tensor) -> Tensor:
    """The model's parameter in place of an alias of it, as in a `state_dict`. Only the parameter shows a tie."""
    own = names.tensors.get(name, tensor)
    is_alias = (own.data_ptr(), own.shape, own.stride()) == (tensor.data_ptr(), tensor.shape, tensor.stride())
    return own if is_alias or tensor.is_meta else tensor


def _tied(model: Any) -> Any:
    """transformers ties weights only after loading them, but the plan must see the ties as `convert` would."""
    weights = ModelMap(model).weights
    ties = [pair for pair in model.all_tied_weights_keys.items() if weights.keys() >= set(pair)]
    return substituted((weights[alias], weights[source].tensor) for alias, source in ties)


def attach_quantizer(model: Any) -> None:
    """Gives a model that `mxtensor.load` filled what `from_pretrained` would have, such as `dequantize`."""
    model.config.quantization_config = MXTensorConfig()
    model.hf_quantizer = _Quantizer(model.config.quantization_config)


@bridge.around(_modeling.PreTrainedModel, "save_pretrained")
def _save_pretrained(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Lends a packed model the quantizer. `convert` leaves none on it, since other models may share its config."""
    given = inspect.signature(original).bind(model, *args, **kwargs).arguments.get("state_dict")
    own = getattr(model, "hf_quantizer", None)
    tensors = model.parameters() if given is None else given.values()
    if not isinstance(own, _Quantizer) and (own is not None or not bridge.any_packed(tensors)):
        return original(model, *args, **kwargs)
    quantizer = _Quantizer(MXTensorConfig())
    quantizer._to_save = given
    quantizer.quantization_config.has_cache = kv_cache.holds_scales(model)
    with (
        # The quantizer gives the names of a checkpoint already, so no conversion is left to undo.
        bridge.with_attributes(model, hf_quantizer=quantizer, _weight_conversions=[]),
        bridge.with_attributes(model.config, quantization_config=quantizer.quantization_config),
    ):
        return original(model, *args, **kwargs)


@bridge.around(_modeling, "get_hf_quantizer")
def _get_quantizer(original: Callable[..., Any], config: Any, quantization_config: Any, *args: Any, **more: Any) -> Any:
    """Takes over our own exports in other tools' layouts, unless the caller says how to load them."""
    settings = getattr(config, "quantization_config", None)
    if quantization_config is not None or not bridge.is_marked(settings):
        return original(config, quantization_config, *args, **more)
    config.quantization_config = MXTensorConfig().to_dict()
    quantizer, *others = original(config, None, *args, **more)
    quantizer.quantization_config = MXTensorConfig.from_dict(settings)  # type: ignore[arg-type]
    return quantizer, *others


bridge.around(_modeling.PreTrainedModel, "get_memory_footprint")(bridge.packed_footprint)
