"""Multi-token prediction: layers beside a checkpoint's model, with which a server drafts further tokens."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from mxtensor._model.naming import ModelMap

# As in mtp.layers.0 (Qwen), model.mtp_layers.0 (MiMo) and model.mtp_block.0 (ERNIE).
NAMED = re.compile(r"((?:[^.]+\.)*?mtp(?:_[^.]+)?)\.")
LAYER = re.compile(r"((?:model\.|language_model\.)*layers\.([0-9]{1,9}))\.")
# DeepSeek's and GLM's are numbered on from the model's own layers, and have these parts besides.
JOINING_PARTS = re.compile(r"(eh_proj|enorm|hnorm)\.")


def named_as_drafts(stored: Collection[str]) -> dict[str, str]:
    """The module that each such tensor is under, by the tensor's name."""
    layers = {name: layer for name in stored if (layer := LAYER.match(name))}
    joining = {layer[1] for name, layer in layers.items() if JOINING_PARTS.match(name, layer.end())}
    numbered = {name: layer[1] for name, layer in layers.items() if layer[1] in joining}
    return numbered | {name: named[1] for name in stored if (named := NAMED.match(name))}


def find_drafts(stored: Collection[str], names: ModelMap) -> dict[str, str]:
    """Those that are no part of the model itself."""
    unknown = [name for name in stored if not (names.host.library and names.place(name))]
    drafts = named_as_drafts(unknown)
    # A checkpoint of little else is a drafter, and they are its model.
    has_others = names.host.library or any(re.search(r"\.[0-9]+\.", name) for name in stored if name not in drafts)
    return drafts if has_others else {}


def served_modules(drafts: Collection[str], stored: Collection[str], names: ModelMap) -> Iterator[str]:
    """What vLLM calls these modules as it builds them, which for most families is not what the files do."""
    for module in drafts:
        if layer := LAYER.match(f"{module}."):
            yield f"model.layers.{layer[2]}"
    if named := [module for module in drafts if NAMED.match(f"{module}.")]:
        yield "mtp"
        first = _layer_count(stored, drafts, names)
        for index in range(_depth(stored, named) if first else 0):
            yield f"model.layers.{first + index}"


def _layer_count(stored: Collection[str], drafts: Collection[str], names: ModelMap) -> int:
    own = [int(layer[2]) + 1 for name in stored if (layer := LAYER.match(name)) and layer[1] not in drafts]
    model: Any = names.model
    config = model.config.get_text_config() if names.host.library == "transformers" else None
    return max([*own, getattr(config, "num_hidden_layers", 0)])  # LongCat counts each of its layers twice.


def _depth(stored: Collection[str], modules: Collection[str]) -> int:
    numbered = re.compile(rf"(?:{'|'.join(map(re.escape, modules))})\.(?:layers\.)?([0-9]+)\.")
    return max(len({found[1] for name in stored if (found := numbered.match(name))}), 1)
