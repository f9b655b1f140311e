"""diffusers' models. A pipeline is no module: each of its components is a model, in a folder of its own."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from mxtensor._extras import require
from mxtensor._model.hosts.plain import Host
from mxtensor._model.hosts.transformers import CONFIG, UnknownModel
from mxtensor._model.limits import TooLarge, limited_building
from mxtensor._model.places import Place

CLASS_KEY = "_class_name"  # In config.json.
PIPELINE_INDEX = "model_index.json"


class DiffusersHost(Host):
    library = "diffusers"
    weights_stem = "diffusion_pytorch_model"

    def place(self, name: str) -> Place | None:
        if name not in self.tensors:  # Older autoencoders have other names for their attention layers.
            (name,) = self.model._fix_state_dict_keys_on_load({name: None})
        return super().place(name)

    def documents(self) -> dict[str, Any]:
        config = json.loads(self.model.to_json_string())
        config.pop("quantization_config", None)
        return {CONFIG: config}

    def kept_dtypes(self, dtype: torch.dtype | None) -> Mapping[str, torch.dtype]:
        return {} if dtype is None else dict.fromkeys(_kept_in_float32(self.model), torch.float32)


def _kept_in_float32(model: Any) -> list[str]:
    """Patterns of its tensors' names."""
    kept = model._keep_in_fp32_modules or []
    return [rf"(^|\.){re.escape(part)}(\.|$)" for part in ([kept] if isinstance(kept, str) else kept)]


def is_diffusers_config(config: Mapping[str, Any]) -> bool:
    return CLASS_KEY in config and "architectures" not in config


def diffusers_skeleton(config: Mapping[str, Any], origin: object, dtype: torch.dtype, tensors: int = 0) -> nn.Module:
    """From the contents of config.json alone. Its parameters are on the meta device, and its buffers are computed."""
    diffusers, accelerate = require("diffusers", "diffusers"), require("accelerate", "diffusers")
    model_class: Any = getattr(diffusers, str(config[CLASS_KEY]), None)
    if not isinstance(model_class, type) or not issubclass(model_class, diffusers.ModelMixin):
        raise UnknownModel(
            f"diffusers {diffusers.__version__} has no model called {config[CLASS_KEY]!r}, "
            f"and code that comes with {origin} is never run"
        )
    usual = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with accelerate.init_empty_weights(include_buffers=False), limited_building(tensors, origin):
            model = model_class.from_config(dict(config))  # type: ignore[attr-defined]
    except (ImportError, TooLarge):
        raise
    except Exception as error:  # Whatever arithmetic on a wrong number raises.
        raise ValueError(
            f"diffusers cannot build a {model_class.__name__} from the {CONFIG} of {origin} "
            f"({type(error).__name__}: {' '.join(str(error).split())[:300]}); correct it, or download it again"
        ) from error
    finally:
        torch.set_default_dtype(usual)
    patterns = _kept_in_float32(model)
    for name, parameter in model.named_parameters():
        if any(re.search(pattern, name) for pattern in patterns):
            parameter.data = parameter.data.float()
    return model
