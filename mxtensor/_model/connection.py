"""Lets the layers that pack a model switch on the integration with its library, which lies above them."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from mxtensor._model.hosts import libraries_in

# Each is given a library's name. The package adds the one that imports `mxtensor.integrations.<name>`.
LISTENERS: list[Callable[[str], object]] = []


def connect(model: nn.Module) -> None:
    """Afterwards, the model's own `save_pretrained`, `from_pretrained` and the like know packed weights."""
    for library in libraries_in(model):
        for listener in LISTENERS:
            listener(library)
