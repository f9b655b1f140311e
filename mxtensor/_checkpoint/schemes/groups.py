"""`config_groups`, in which compressed-tensors and ModelOpt say how each layer is quantized."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from mxtensor._formats import FP8_FORMATS, Format

# Their settings cannot tell all of our FP8 recipes apart, so our exports also name the formats of each such group.
OWN_FORMATS = "mxtensor_formats"


class Groups:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.schemes: Mapping[str, Any] = settings.get("config_groups") or {}
        self._own = settings.get(OWN_FORMATS) or {}
        self._targets = {name: set(group.get("targets") or ["Linear"]) for name, group in self.schemes.items()}
        self._patterns = {
            name: [re.compile(target[3:]) for target in targets if target.startswith("re:")]
            for name, targets in self._targets.items()
        }

    def _rank(self, module: str, name: str) -> tuple[bool, bool, bool]:
        is_matched = any(pattern.match(module) for pattern in self._patterns[name])
        return module in self._targets[name], is_matched, "Linear" in self._targets[name]

    def best(self, module: str, names: Iterable[str]) -> str:
        """As in compressed-tensors, a name wins over a pattern, a pattern over a class, and then the first group."""
        return max(names, key=lambda name: self._rank(module, name))

    def targeting(self, module: str) -> str | None:
        """The group that a module is in, if any names it."""
        name = self.best(module, self.schemes) if self.schemes else None
        return name if name is not None and any(self._rank(module, name)) else None

    def own_recipe(self, module: str) -> tuple[Format, Format | None] | None:
        """The formats of a layer's weight and activations, if we wrote it and one of them is FP8."""
        record = self._own.get(self.targeting(module)) if self._own else None
        if record is None:
            return None
        return Format.named(record["weights"]), record["activations"] and Format.named(record["activations"])


def own_formats(recipes: Mapping[str, tuple[Format, Format | None]]) -> dict[str, Any]:
    """The settings that `own_recipe` reads, from the recipe of each group."""
    records = {
        name: {"weights": format.name, "activations": activations and activations.name}
        for name, (format, activations) in recipes.items()
        if format in FP8_FORMATS or activations in FP8_FORMATS
    }
    return {OWN_FORMATS: records} if records else {}
