"""transformers' models. It builds them from config.json, and renames, joins and splits tensors as it loads."""

import copy
import json
import re
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mxtensor import _compat
from mxtensor._extras import require
from mxtensor._model.hosts.plain import Host
from mxtensor._model.limits import TooLarge, limited_building
from mxtensor._model.places import NUMBER, ONE_EXPERT, Place, Slab

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
# Conversions after which a weight's inputs still run along the same axis.
KEEP_AXES = {"Chunk", "Split", "Concatenate", "Interleave", "PermuteForRope", "Inkling2LoopDequantizeExperts"}

# The tasks of language models, as transformers' tables of classes name them.
LANGUAGE_TASKS = ("CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM")
# Where several classes fit a checkpoint equally well, these tasks are the likeliest.
USUAL_TASKS = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "SEQUENCE_CLASSIFICATION")
TASK_TABLE = re.compile(r"MODEL_FOR_\w+_MAPPING")


def is_transformers_model(module: nn.Module) -> bool:
    """Asking imports no library."""
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def has_language_task(model: Any) -> bool:
    """Whether it writes text, or is the body of a model that does."""
    auto = require("transformers.models.auto.modeling_auto", "transformers")
    tables = (getattr(auto, f"MODEL_FOR_{task}_MAPPING_NAMES", ()) for task in LANGUAGE_TASKS)
    return any(model.config.model_type in table for table in tables) or model.can_generate()


class UnknownModel(ValueError):
    """transformers has no class for the checkpoint."""


class Converter(NamedTuple):
    """One of transformers' rules for making a model's tensors from stored ones."""

    rule: Any
    model: Any

    def run(self, target: str, inputs: Iterable[tuple[str, str | None, Tensor]]) -> dict[str, Tensor]:
        """Each input is a stored name, its place's pattern, and the tensor."""
        rule = copy.deepcopy(self.rule)
        for name, pattern, tensor in inputs:
            rule.add_tensor(target, name, pattern, tensor)
        made = rule.convert(target, model=self.model, config=self.model.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}

    def made_with(self, target: str) -> list[str]:
        """The names of its other results."""
        first, *others = self.rule.target_patterns
        return [target.replace(first, other) for other in others]

    def stored_axis(self, axis: int, has_final_shape: bool) -> int | None:
        """The axis of an input that becomes `axis` of the result, if that can be told."""
        for step in reversed(self.rule.operations):
            kind = type(step).__name__
            if kind == "Transpose":
                if not (step.check_dims and has_final_shape):
                    axis = {step.dim0: step.dim1, step.dim1: step.dim0}.get(axis, axis)
            elif kind in ("MergeModulelist", "ErnieFuseAndSplitTextVisionExperts"):
                axis -= 1
            elif kind not in KEEP_AXES:
                return None
        return axis


class TransformersHost(Host):
    library = "transformers"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._loading = require("transformers.core_model_loading", "transformers")
        rules = require("transformers.conversion_mapping", "transformers").get_model_conversion_mapping(model)
        self._converters = [rule for rule in rules if isinstance(rule, self._loading.WeightConverter)]
        self._renamings = [rule for rule in rules if not isinstance(rule, self._loading.WeightConverter)]

    def place(self, name: str) -> Place | None:
        for rules in ((self._renamings, self._converters), ([], [])):
            renamed, pattern = self._loading.rename_source_key(name, *rules, self.model.base_model_prefix, self.tensors)
            if renamed in self.tensors:
                return Place(renamed) if pattern is None else self._converted(name, renamed, pattern)
        return None

    def _converted(self, name: str, renamed: str, pattern: str) -> Place:
        rule = next(rule for rule in reversed(self._converters) if pattern in rule.source_patterns)
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in rule.operations]
        one = ONE_EXPERT.fullmatch(name)
        if one and steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
            return Place(
                renamed, Slab(int(one["expert"]), rule.source_patterns.index(pattern), len(rule.source_patterns))
            )
        return Place(renamed, None, Converter(rule, self.model), pattern)

    def as_stored(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        twin = copy.copy(self.model)
        twin._weight_conversions = None  # Undo all of the class's conversions.
        return self._loading.revert_weight_conversion(twin, tensors)

    def documents(self) -> dict[str, Any]:
        config = json.loads(self.model.config.to_json_string())
        config.pop("quantization_config", None)
        # A loader that lacks the model's own class takes the one that it derives from.
        own = type(self.model)
        base = next(each for each in own.__mro__ if each.__module__.startswith("transformers."))
        classes = [own] if base is own or base.__name__.endswith("PreTrainedModel") else [own, base]
        config |= {
            "architectures": [each.__name__ for each in classes],
            "dtype": str(self.model.dtype).removeprefix("torch."),
        }
        if not self.model.can_generate():
            return {CONFIG: config}
        return {CONFIG: config, GENERATION_CONFIG: json.loads(self.model.generation_config.to_json_string())}

    def kept_dtypes(self, dtype: torch.dtype | None) -> Mapping[str, torch.dtype]:
        return self.model._get_dtype_plan(dtype or self.model.dtype)

    def finish_loading(self, loaded: Iterable[Tensor], device: torch.device | str | None) -> None:
        """Has transformers compute what checkpoints do not hold, such as rotary frequencies."""
        given = set()  # One that is on the meta device will be read later.
        for tensor in loaded:
            given.add(id(tensor))
            tensor._is_hf_initialized = True  # type: ignore[attr-defined]
        tables = [
            table
            for module in self.model.modules()
            for table in (_compat.parameters_of(module), _compat.buffers_of(module))
        ]
        pending = [
            (table, name, old)
            for table in tables
            for name, old in table.items()
            if old is not None and old.is_meta and id(old) not in given
        ]
        for table, name, old in pending:
            blank = torch.empty_like(old, device=device or "cpu")
            table[name] = nn.Parameter(blank, old.requires_grad) if isinstance(old, nn.Parameter) else blank
        for module in self.model.modules() if pending else ():
            # Some initializers write through `.data`, which does not show that a tensor was loaded.
            if all(hasattr(tensor, "_is_hf_initialized") for tensor in chain(module.parameters(), module.buffers())):
                module._is_hf_initialized = True
        if pending:
            self.model.initialize_weights()
        super().finish_loading(loaded, device)


def stored_together(model: Any, names: Collection[str]) -> dict[str, str]:
    """For each weight that the model's checkpoints hold in one tensor with others, the first of them."""
    if not is_transformers_model(model):
        return {}
    rules = require("transformers.conversion_mapping", "transformers").get_model_conversion_mapping(model)
    splits = [rule for rule in rules if len(rule.source_patterns) == 1 < len(rule.target_patterns)]
    firsts = [(rule, name) for rule in splits for name in names if rule.target_patterns[0] in name]
    return {other: name for rule, name in firsts for other in Converter(rule, model).made_with(name)}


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


def skeleton_of(
    contents: Mapping[str, Any], origin: object, dtype: torch.dtype, stored: Collection[str] = ()
) -> nn.Module:
    """From the contents of config.json, and the names of the `stored` tensors: the more, the larger it may be."""
    config = parse_config(contents, origin)
    transformers = require("transformers", "transformers")
    names = [str(name) for name in config.architectures or []]

    def build(model_class: type) -> nn.Module:
        return _build(model_class, copy.deepcopy(config), dtype, origin, len(stored))

    for named in (getattr(transformers, name, None) for name in names):
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return build(named)
    if classes := _classes_for(config, names):
        return _best_fitting(classes, build, stored) if stored else build(classes[0])
    raise UnknownModel(f"transformers has no class for the {config.model_type} model in {origin}")


def _classes_for(config: Any, names: list[str]) -> list[type]:
    """Its classes for every task. Those for the task in one of `names` come first, and the bare body last."""
    auto = require("transformers.models.auto.modeling_auto", "transformers")
    tasks = [f"MODEL_FOR_{task}_MAPPING" for task in USUAL_TASKS]
    tasks += [*sorted(filter(TASK_TABLE.fullmatch, vars(auto))), "MODEL_MAPPING"]
    found = [table[type(config)] for task in tasks if type(config) in (table := getattr(auto, task))]
    classes = dict.fromkeys(each for entry in found for each in (entry if isinstance(entry, tuple) else [entry]))
    suffixes = tuple(f"For{name.rpartition('For')[2]}" for name in names)
    return sorted(classes, key=lambda each: not each.__name__.endswith(suffixes))


def _best_fitting(classes: list[type], build: Callable[[type], nn.Module], stored: Collection[str]) -> nn.Module:
    """The first model that lacks the fewest kinds of tensor, and then leaves the fewest unused."""
    examples = {NUMBER.sub("*", name): name for name in stored}.values()

    def misfit(model: nn.Module) -> tuple[int, int]:
        host = TransformersHost(model)
        places = [host.place(name) for name in examples]
        filled = {id(host.tensors[place.name]) for place in places if place}
        kinds = {NUMBER.sub("*", name) for name in host.tensors}
        kinds -= {NUMBER.sub("*", name) for name, tensor in host.tensors.items() if id(tensor) in filled}
        return len(kinds), places.count(None)

    models = []
    errors = []
    for each in classes:
        try:
            models.append(build(each))
        except ValueError as error:  # A task may need settings that this configuration lacks.
            errors.append(error)
    if not models:
        raise errors[0]
    return min(models, key=misfit)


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
