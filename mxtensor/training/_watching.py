"""How a product shows itself to the monitors that are open. With none, that is one test of a list."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mxtensor._layouts import Packed
from mxtensor.training._recipe import Recipe

WATCHERS: list[Any] = []


class Seen(NamedTuple):
    """`out = x @ weight.T`, on this rank's shards and before any cast."""

    owner: object  # The `Target` of a converted weight, or None in a direct call.
    recipe: Recipe
    x: Tensor
    weight: Tensor
    offsets: Tensor | None
    maximum: Tensor | None  # What the weight's outer scale follows, if not its own values.
    out: Tensor
    listeners: list[Any] | None = None  # If `out` only stands in, these are called with the true one's gradient.


def is_watched() -> bool:
    """Compiled code never reads the list, so opening a monitor does not compile it again."""
    return not torch.compiler.is_compiling() and bool(WATCHERS)


def show(seen: Seen) -> None:
    for watcher in WATCHERS:
        watcher.see(seen)


def show_gathered(module: nn.Module, attribute: str, shard: Tensor, packed: Packed) -> None:
    """A weight that travels packed is rounded there, and loses nothing more in its products."""
    for watcher in WATCHERS:
        watcher.see_gathered(module, attribute, shard, packed)
