"""A diffusers quantizer. Importing this module registers it, and so does any call that packs such a model.

model = FluxTransformer2DModel.from_pretrained(name, quantization_config=MXTensorConfig("nvfp4"))
model.save_pretrained(folder)
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import StrEnum
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mxtensor._checkpoint import bridge
from mxtensor._checkpoint.entries import Entry, Form
from mxtensor._checkpoint.files.containers import Contents
from mxtensor._checkpoint.fitting import Loader, fitted
from mxtensor._checkpoint.placement import check_not_on_disk, wanted_dtypes
from mxtensor._checkpoint.schemes.fp8 import FP8_DTYPES
from mxtensor._checkpoint.schemes.native import Native
from mxtensor._checkpoint.source import assemble
from mxtensor._extras import require
from mxtensor._model.naming import ModelMap
from mxtensor._quantization.convert import carry_out
from mxtensor._quantization.plan import plan
from mxtensor._tensor import BlockScaledTensor
from mxtensor.integrations.diffusers import _lora  # noqa: F401  It wraps diffusers' calls that fuse adapters.

__all__ = ["MXTensorConfig"]

_auto = require("diffusers.quantizers.auto", "diffusers")
_base = require("diffusers.quantizers.base", "diffusers")
_configs = require("diffusers.quantizers.quantization_config", "diffusers")
_groups = require("diffusers.hooks.group_offloading", "diffusers")
_modeling = require("diffusers.models.modeling_utils", "diffusers")

with suppress(ImportError):  # A pipeline's text encoders are transformers' models.
    import_module("mxtensor.integrations.transformers")


class _Method(StrEnum):
    MXTENSOR = Native.method  # diffusers reads its `.value`.


class MXTensorConfig(bridge.Choices, _configs.QuantizationConfigMixin):  # type: ignore[name-defined]
    """Packs weights as `from_pretrained` or `from_single_file` reads them.

    It takes the arguments of `mxtensor.convert` that need no data.
    """

    quant_method = _Method.MXTENSOR

    def to_diff_dict(self) -> dict[str, Any]:
        return self.to_dict()  # It is what is printed.


class _Quantizer(_base.DiffusersQuantizer):  # type: ignore[name-defined]
    is_serializable = True
    is_trainable = True  # Through adapters; the packed weights are frozen.
    is_compileable = True
    supports_parallel_loading = False
    use_keep_in_fp32_modules = True

    def __init__(self, quantization_config: MXTensorConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self._forget()

    def _forget(self) -> None:
        """Drops what is held while a model loads."""
        self._files: list[Any] = []
        self._keys: list[str] = []
        self._notes: list[str] = []
        self._loaders: dict[str, Loader] = {}
        self._names: Any = None

    def validate_environment(self, *args: Any, device_map: Any = None, **unused: Any) -> None:
        check_not_on_disk(device_map)

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[Any]) -> list[str]:
        self._files = checkpoint_files
        self._keys = list(loaded_keys)
        return self._keys  # It is corrected in place, once there is a model.

    def _process_model_before_weight_loading(self, model: Any, state_dict: Any = None, **unused: Any) -> None:
        self._names = ModelMap(model)
        if state_dict is not None:  # From a single file, whose tensors diffusers has renamed.
            self.pre_quantized = False  # It says otherwise of every single file.
            entries = {name: _entry(name, tensor) for name, tensor in state_dict.items()}
            source = assemble(Path("the single file"), None, {Path(): Contents(entries, {})}, {}, {})
        elif self.pre_quantized and not str(self._files[0]).endswith(".safetensors"):
            return  # PyTorch's own files hold packed tensors whole.
        else:
            source = bridge.open_files(self._files, self.quantization_config)
        request = None if self.pre_quantized else self.quantization_config._request()
        self._loaders = bridge.our_loaders(source, self._names, request)
        self._notes = source.notes
        self._keys[:] = self.maybe_update_state_dict(dict.fromkeys(self._keys))

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Puts a stand-in for each of our tensors in the place of its parts, in the shard that has the last one."""
        state_dict = dict(state_dict)
        for name, loader in self._loaders.items():
            parts = [part for entry in loader.entries for part in entry.stored]
            is_here = parts[-1] in state_dict or name in state_dict
            for part in parts:
                state_dict.pop(part, None)
            if is_here:
                state_dict[name] = torch.empty_like(self._names.tensors[name], device="meta")
        return state_dict

    def check_if_quantized_param(self, model: Any, value: Tensor, name: str, *args: Any, **unused: Any) -> bool:
        # Under a quantizer, diffusers does not cast float8 tensors to the dtype that was asked for.
        return name in self._loaders or isinstance(value, BlockScaledTensor) or value.dtype in FP8_DTYPES

    def create_quantized_param(
        self, model: Any, value: Tensor, name: str, device: Any, *args: Any, dtype: Any = None, **unused: Any
    ) -> None:
        wanted = self._names.tensors[name]
        own = wanted_dtypes(self._names, dtype, [name])[name]
        tensor = fitted(name, self._loaders[name].read()[name] if name in self._loaders else value, wanted, own, device)
        if isinstance(wanted, nn.Parameter):
            tensor = nn.Parameter(tensor, wanted.requires_grad and not isinstance(tensor, BlockScaledTensor))
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, tensor)

    def _process_model_after_weight_loading(self, model: Any, **unused: Any) -> Any:
        if not self.pre_quantized and not bridge.any_packed(model.parameters()):  # Without `low_cpu_mem_usage`.
            carry_out(model, plan(model, self.quantization_config._request()))
        bridge.warn_of(self._notes)
        self._forget()
        model.register_to_config(quantization_config=self.quantization_config.to_dict())
        return model

    def _dequantize(self, model: Any) -> Any:
        model._internal_dict = type(model.config)({k: v for k, v in model.config.items() if k != "quantization_config"})
        return bridge.dequantize_weights(model)

    def get_state_dict_and_metadata(
        self, state_dict: dict[str, Tensor], safe_serialization: bool = False
    ) -> tuple[Mapping[str, Tensor], dict[str, str]]:
        return bridge.encoded(state_dict) if safe_serialization else (state_dict, {})


def _entry(name: str, tensor: Tensor) -> Entry:
    return Entry(Form.of(tensor), tensor.cpu, (name,))


_auto.AUTO_QUANTIZATION_CONFIG_MAPPING[Native.method] = MXTensorConfig
_auto.AUTO_QUANTIZER_MAPPING[Native.method] = _Quantizer


@bridge.around(_auto.DiffusersAutoQuantizer, "merge_quantization_configs")
def _merge_configs(original: Callable[..., Any], stored: Any, given: Any) -> Any:
    """Takes over our own exports in other tools' layouts, unless the caller says how to load them."""
    is_ours = bridge.is_marked(stored) and isinstance(given, MXTensorConfig | None)
    return original(MXTensorConfig.from_dict(stored) if is_ours else stored, given)


@bridge.around(_modeling.ModelMixin, "save_pretrained")
def _save_pretrained(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Lends the quantizer to a model that was packed some other way."""
    if getattr(model, "hf_quantizer", None) is not None or not bridge.any_packed(model.parameters()):
        return original(model, *args, **kwargs)
    config = MXTensorConfig()
    with bridge.with_attributes(model, hf_quantizer=_Quantizer(config), _internal_dict=model.config):
        model.register_to_config(quantization_config=config.to_dict())
        return original(model, *args, **kwargs)


@bridge.around(_groups.ModuleGroup, "__init__")
def _check_group(original: Callable[..., None], group: Any, *args: Any, **kwargs: Any) -> None:
    original(group, *args, **kwargs)
    if group.offload_to_disk_path is not None and bridge.any_packed(group.tensor_to_key):
        raise ValueError("packed weights cannot be offloaded to disk; leave out offload_to_disk_path")


bridge.around(_modeling.ModelMixin, "get_memory_footprint")(bridge.packed_footprint)
