"""Models without weights, which tell what a checkpoint's tensors are for."""

from __future__ import annotations

import json
import re
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mxtensor._checkpoint.entries import Form
from mxtensor._checkpoint.files.folders import CONFIG
from mxtensor._checkpoint.limits import TooLarge, limited_building
from mxtensor._checkpoint.source import Checkpoint
from mxtensor._extras import require
from mxtensor._formats import FLOAT_DTYPES

EMBEDDING_NAMES = re.compile(r"(^|_)(emb|embed|embeds|embedding|embeddings)(_|$)|^(wte|wpe|shared)$|attention_bias$")


class UnknownModel(ValueError):
    """transformers has no class for the checkpoint."""


def is_transformers_model(model: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def parse_config(config: Mapping[str, Any], origin: object) -> Any:
    """A transformers configuration, from the contents of config.json."""
    if "model_type" not in config:
        raise UnknownModel(f"{origin} has no {CONFIG} with a model_type")
    transformers = require("transformers", "transformers")
    if not isinstance(config["model_type"], str) or config["model_type"] not in transformers.CONFIG_MAPPING:
        raise UnknownModel(
            f"transformers {transformers.__version__} has no model of type {config['model_type']!r}, "
            f"and code that comes with {origin} is never run"
        )
    with tempfile.TemporaryDirectory() as folder:  # AutoConfig reads only files, and only in plain UTF-8.
        Path(folder, CONFIG).write_text(json.dumps(_without_hub_kernels(config)))
        try:
            parsed = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # Its validation raises classes of its own.
            raise ValueError(
                f"transformers rejects the {CONFIG} of {origin}: {' '.join(str(error).split())}"
            ) from error
    parsed.name_or_path = str(origin)
    return parsed


def _without_hub_kernels(config: Mapping[str, Any]) -> dict[str, Any]:
    """A configuration can name a repository of kernels, which transformers would fetch and run."""
    return {
        key: _without_hub_kernels(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not ("_implementation" in key and "/" in str(value))
    }


def build_skeleton(checkpoint: Checkpoint, dtype: torch.dtype | None = None) -> nn.Module:
    """The checkpoint's transformers model, on the meta device."""
    return skeleton_of(checkpoint.config, checkpoint.path, dtype or checkpoint.dtype, len(checkpoint.entries))


def skeleton_of(contents: Mapping[str, Any], origin: object, dtype: torch.dtype, tensors: int = 0) -> nn.Module:
    """From the contents of config.json alone. The more `tensors` are stored, the larger the model may be."""
    config = parse_config(contents, origin)
    transformers = require("transformers", "transformers")
    named = [getattr(transformers, str(name), None) for name in config.architectures or []]
    usual = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING]
    for candidate in named + [mapping[type(config)] for mapping in usual if type(config) in mapping]:
        if isinstance(candidate, type) and issubclass(candidate, transformers.PreTrainedModel):
            return _build(candidate, config, dtype, origin, tensors)
    raise UnknownModel(f"transformers has no class for the {config.model_type} model in {origin}")


def _build(model_class: Any, config: Any, dtype: torch.dtype, origin: object, tensors: int) -> nn.Module:
    safe_creation = require("transformers.initialization", "transformers").meta_device_safe_creation_ops
    try:
        with torch.device("meta"), safe_creation(), limited_building(tensors, origin):
            return model_class._from_config(config, dtype=dtype)
    except (ImportError, TooLarge):
        raise
    except Exception as error:  # Whatever arithmetic on a wrong number raises.
        raise ValueError(
            f"transformers cannot build a {model_class.__name__} from the {CONFIG} of {origin} "
            f"({type(error).__name__}: {' '.join(str(error).split())[:300]}); correct it, or download it again"
        ) from error


class Conv1D(nn.Module):
    """Stands in for GPT-2's layer of this name, whose weight is (in, out)."""


class Experts(nn.Module):
    """Stands in for a layer of a mixture of experts, whose 3-D weights are (experts, out, in)."""


def guess_skeleton(forms: Mapping[str, Form]) -> nn.Module:
    """A tree of modules with these tensors, whose kinds are guessed from their names and shapes."""
    matrices = {
        name.rpartition(".")[0]: form
        for name, form in forms.items()
        if name.rpartition(".")[2] == "weight" and len(form.shape) == 2 and form.dtype in FLOAT_DTYPES
    }
    # A bias shows which way an oblong weight lies, and square ones of the same name lie likewise.
    inputs_first = {
        path.rpartition(".")[2]
        for path, form in matrices.items()
        if f"{path}.bias" in forms and forms[f"{path}.bias"].shape == form.shape[1:] != form.shape[:1]
    }

    def module_at(path: str) -> nn.Module:
        leaf = path.rpartition(".")[2]
        if path not in matrices:
            return Experts() if re.search(r"expert|moe\b", path) else nn.Module()
        if EMBEDDING_NAMES.search(leaf):
            return nn.Embedding(1, 1, _weight=torch.empty(1, 1, device="meta"))
        return Conv1D() if leaf in inputs_first else nn.Linear(1, 1, bias=False, device="meta")

    root = module_at("")
    for name, form in forms.items():
        module, (*path, leaf) = root, name.split(".")
        for depth, child in enumerate(path, 1):  # The tables take names that attributes could not have.
            if child not in module._modules:
                module._modules[child] = module_at(".".join(path[:depth]))
            module = module._modules[child]  # type: ignore[assignment]
        module._parameters[leaf] = nn.Parameter(torch.empty(form.shape, dtype=form.dtype, device="meta"), False)
    return root


def skeleton_or_guess(checkpoint: Checkpoint) -> nn.Module:
    try:
        return build_skeleton(checkpoint)
    except (UnknownModel, ImportError) as error:
        checkpoint.notes.append(f"layers were recognised by their names, since {error}")
        return guess_skeleton({name: entry.form for name, entry in checkpoint.entries.items()})
