"""Where a stored tensor goes in a model."""

import re
from typing import Any, NamedTuple

from torch import Tensor

NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")  # Of a layer or an expert.
ONE_EXPERT = re.compile(r"(?P<block>.*\.|)(?P<expert>\d+)\.((?P<layer>[^.]+)\.)?(?P<kind>weight|bias)")


class Slab(NamedTuple):
    """One layer of one expert, in a parameter that stacks them all."""

    expert: int
    part: int
    parts: int
    transposed: bool = False
    interleaved: bool = False

    def of(self, stack: Tensor) -> Tensor:
        """A view of it."""
        rows = stack[self.expert].t() if self.transposed else stack[self.expert]
        size = rows.shape[0] // self.parts
        return rows[self.part :: self.parts] if self.interleaved else rows[self.part * size : (self.part + 1) * size]


class Place(NamedTuple):
    name: str
    slab: Slab | None = None
    converter: Any = None  # A conversion of the host's that it must pass through,
    pattern: str | None = None  # and which of that one's inputs it is.
