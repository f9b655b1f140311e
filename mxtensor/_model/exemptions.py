"""The parts of a model that stay dense unless they are asked for. The model is asked first, and then its names."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any, NamedTuple

from torch import nn

from mxtensor._model import families
from mxtensor._model.hosts.transformers import has_language_task, is_transformers_model

Modules = Mapping[str, nn.Module]  # All of a model's, by path, with each before its children.


class Part(Enum):
    """Of two that describe one module, the later is reported."""

    FLOAT32 = "listed in the model's _keep_in_fp32_modules"
    TASK_HEAD = "task head"
    PROJECTOR = "projector of a vision or audio tower"
    TOWER = "vision or audio tower"
    HEAD = "output head"
    ROUTER = "MoE router"
    ADAPTER = "adapter"


class Exemption(NamedTuple):
    part: Part
    scope: str  # The path of the module, or the name of the parameter, that is this part.


class Exemptions:
    def __init__(self, modules: Modules) -> None:
        around_text = _around_language_models(modules)
        towers = _towers(modules, around_text) if around_text else []
        found = {
            Part.FLOAT32: _kept_in_float32(modules),
            Part.TASK_HEAD: _task_heads(modules),
            Part.PROJECTOR: _projectors(modules, towers, around_text),
            Part.TOWER: towers,
            Part.HEAD: _output_heads(modules),
            Part.ROUTER: _routers(modules),
            Part.ADAPTER: _adapters(modules),
        }
        self._parts = {scope: part for part, scopes in found.items() for scope in scopes}

    def of(self, name: str) -> Exemption | None:
        """The most telling of the parts that hold a parameter, at its widest."""
        held = [Exemption(self._parts[scope], scope) for scope in _scopes(name) if scope in self._parts]
        return max(reversed(held), key=lambda each: list(Part).index(each.part), default=None)


def _scopes(name: str) -> Iterator[str]:
    """The name, and each path above it down to the root's empty one."""
    while name:
        yield name
        name = _parent(name)
    yield name


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


def _leaf(path: str) -> str:
    return path.rpartition(".")[2]


def _children(path: str, module: nn.Module) -> dict[str, nn.Module]:
    return {f"{path}.{name}".removeprefix("."): child for name, child in module.named_children()}


def _answer(module: nn.Module, question: str) -> Any:
    """What a method gives, where the class has it. Libraries define some that only raise."""
    try:
        return getattr(module, question)() if hasattr(type(module), question) else None
    except NotImplementedError:
        return None


def _kept_in_float32(modules: Modules) -> Iterator[str]:
    for path, module in modules.items():
        listed = [name for key in families.FLOAT32_LISTS for name in getattr(type(module), key, None) or ()]
        listed += [name for key in families.FLOAT32_LISTS for name in vars(module).get(key) or ()]
        if not listed:
            continue
        # Whole names only: "wo" is not in "word_embeddings", nor "gate" in "gate_proj".
        names = "|".join(".*".join(map(re.escape, name.split("*"))) for name in listed)
        pattern = re.compile(rf"(^|\.)({names})(?=\.|$)")
        for name, _ in module.named_parameters(path, remove_duplicate=False):
            if found := pattern.search(name):
                yield name[: found.end()].removesuffix(".weight")


def _output_heads(modules: Modules) -> Iterator[str]:
    declared = {id(_answer(module, "get_output_embeddings")) for module in modules.values()}
    for path, module in modules.items():
        is_named = _leaf(path) in families.HEAD_NAMES or path in families.TOP_LEVEL_HEAD_NAMES
        if path and (id(module) in declared or (is_named and hasattr(module, "weight"))):
            yield path


def _task_heads(modules: Modules) -> Iterator[str]:
    """What a model for a task adds to its body."""
    answers = [_answer(module, "get_classifier") for module in modules.values()]  # As in timm.
    declared = {id(head) for answer in answers for head in (answer if isinstance(answer, tuple) else [answer])}
    for path, module in modules.items():
        is_known = families.TASK_HEAD_CLASS.fullmatch(f"{type(module).__module__}.{type(module).__name__}")
        if path and (id(module) in declared or is_known):
            yield path
        is_model = is_transformers_model(module)
        if path and not is_model:
            continue
        body = module.base_model if is_model else module
        has_task = body is not module or (is_model and type(module).__name__.endswith("Classification"))
        for name, child in _children(path, module).items():
            is_added = has_task and child is not body
            if (is_added or families.TASK_HEAD.fullmatch(_leaf(name))) and not _is_network(child):
                yield name


def _is_network(module: nn.Module) -> bool:
    """Whether it is a model in its own right, such as a second decoder, and so more than a head or a projector."""
    return any(
        is_transformers_model(each) or families.MIXER.search(f"{name} {type(each).__name__}")
        for name, each in module.named_modules()
    )


def _around_language_models(modules: Modules) -> set[str]:
    """The paths above each table of tokens. A model that only compares texts, as CLIP does, has no language model."""
    if models := [module for module in modules.values() if is_transformers_model(module)]:
        has_language_model = any(map(has_language_task, models))
    else:
        has_language_model = any(_leaf(path) in families.LANGUAGE_NAMES for path in modules)
    tables = (path for path, module in modules.items() if isinstance(module, nn.Embedding) and has_language_model)
    return {scope for path in tables if families.TOKEN_TABLE.fullmatch(_leaf(path)) for scope in _scopes(path)}


def _towers(modules: Modules, around_text: set[str]) -> list[str]:
    """The encoders that feed a language model."""
    models: list[Any] = [module for module in modules.values() if is_transformers_model(module)]
    configs = (
        getattr(m.config, key, None) for m in models for key in m.config.sub_configs if families.SENSE.search(key)
    )
    senses = {id(config) for config in configs if config is not None}
    # A model whose own encoder takes no text, such as Whisper, is itself a vision or audio model.
    encoders = {id(model.get_encoder()) for model in models if model.config.is_encoder_decoder}
    own = {path for path, module in modules.items() if id(module) in encoders} - around_text
    towers: dict[str, None] = {}
    for path, module in modules.items():
        if path in around_text or any(scope in own or scope in towers for scope in _scopes(path)):
            continue
        takes_no_text = is_transformers_model(module) and "text" not in module.input_modalities  # type: ignore[operator]
        if takes_no_text or id(vars(module).get("config")) in senses or families.TOWER.fullmatch(_leaf(path)):
            towers[path] = None
    return list(towers)


def _projectors(modules: Modules, towers: list[str], around_text: set[str]) -> Iterator[str]:
    """What stands between the towers, or the raw patches of an image, and the language model."""
    around_towers = set(map(_parent, towers))
    for holder in around_towers | around_text:
        children = _children(holder, modules[holder])
        has_whole_model = any(is_transformers_model(children[path]) for path in children.keys() & around_text)
        for path in children.keys() - around_text:
            is_named = families.PROJECTOR.search(_leaf(path)) and (towers or not _is_network(children[path]))
            if is_named or (holder in around_towers and has_whole_model and not _is_network(children[path])):
                yield path


def _routers(modules: Modules) -> Iterator[str]:
    for path, module in modules.items():
        is_named = families.ROUTER.search(f"{_leaf(path)} {type(module).__name__}")
        # A dense MLP may have a `gate` too, so look for experts beside it.
        is_gate = _leaf(path) in families.GATE_NAMES and _holds_experts(modules[_parent(path)])
        if (is_named or is_gate) and not _holds_experts(module):
            yield path
        elif (experts := _count_of_experts(module)) is not None:
            children = _children(path, module).items()
            yield from (name for name, child in children if _is_linear_to(child, experts))


def _holds_experts(block: nn.Module) -> bool:
    if any("expert" in name and next(child.parameters(), None) is not None for name, child in block.named_children()):
        return True
    others = (each for each in block.modules() if not isinstance(each, nn.Conv1d))
    return any(not nn.parameter.is_lazy(p) and p.dim() == 3 for each in others for p in each.parameters(recurse=False))


def _count_of_experts(block: nn.Module) -> int | None:
    experts = dict(block.named_children()).get("experts")
    if isinstance(experts, (nn.ModuleList, nn.ModuleDict)):
        return len(experts)
    stacks = () if experts is None else experts.parameters(recurse=False)
    return next((len(stack) for stack in stacks if stack.dim() == 3), None)


def _is_linear_to(module: nn.Module, experts: int) -> bool:
    """Whether it gives one score for each expert."""
    return isinstance(module, nn.Linear) and module.out_features == experts < module.in_features


def _adapters(modules: Modules) -> Iterator[str]:
    for path, module in modules.items():
        yield from (f"{path}.{name}".removeprefix(".") for name in getattr(type(module), "adapter_layer_names", ()))
        if families.ADAPTER.fullmatch(_leaf(path)):
            yield path
