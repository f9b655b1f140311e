"""Where calibration finds a block's weights, and leaves its results."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from torch import nn

from mxtensor._quantization.calibration.shelf import Shelf

if TYPE_CHECKING:
    from mxtensor._quantization.calibration.block import Block, Work
    from mxtensor._quantization.calibration.chain import Chain


class Store:
    """A model in memory: its weights are all there, and its results stay on the jobs. A checkpoint's does more."""

    is_whole = True  # Whether all weights are in place. Otherwise a block's are read for it, and then dropped.
    keeps_blocks = False  # Whether `keep` does anything, so that working by blocks is worth its cost.

    def __init__(self, shelf: Shelf | None = None) -> None:
        self.shelf = shelf or Shelf()

    def holding(self, block: nn.Module) -> AbstractContextManager[None]:
        """Has the block's weights in place for a while."""
        return nullcontext()

    def load_whole(self, reason: str) -> None:
        """Puts all weights in place for good."""

    def recall(self, key: str) -> Any:
        """What this run, or an interrupted one like it, gave to `remember`; or else None."""

    def remember(self, key: str, facts: Any) -> None:
        """`facts` are JSON."""

    def keep(self, block: Block, chain: Chain | None) -> None:
        """Takes a finished block, with the chain just past it; or a whole model that has none."""

    def resume(self, chain: Chain, work: Work) -> None:
        """Moves the chain past the blocks that an interrupted run kept."""
