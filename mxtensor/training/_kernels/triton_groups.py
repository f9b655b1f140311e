"""Device functions that find a group's place from the offsets, which the host never reads."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mxtensor._layouts import divide_up


class Groups(NamedTuple):
    offsets: Any
    number: Any
    tokens: Any


def describe_groups(offsets: Tensor, tokens: int) -> tuple[Groups, int]:
    """The kernel's argument, and a vector length with room for the group of tokens past the last offset."""
    return Groups(offsets, len(offsets), tokens), triton.next_power_of_2(len(offsets) + 1)


def band_count(groups: Groups, block: int, height: int) -> int:
    """Enough bands for any offsets, and to cover the room that they leave over."""
    return divide_up(groups.tokens + (groups.number + 1) * block, height) + groups.number


@triton.jit
def group_extents(groups: Groups, SLOTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each group's first token and size, within the tokens whatever the offsets hold."""
    index = tl.arange(0, SLOTS)
    begins = tl.load(groups.offsets + index - 1, (index > 0) & (index <= groups.number), other=0)
    ends = tl.load(groups.offsets + index, index < groups.number, other=0x7FFFFFFF)
    begins = tl.minimum(tl.maximum(begins, 0), groups.tokens)
    return begins, tl.minimum(tl.maximum(ends, begins), groups.tokens) - begins


@triton.jit
def entry(values: tl.tensor, group: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == group, values, 0))


@triton.jit
def steps_before(sizes: tl.tensor, group: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """How many steps the earlier groups take, each rounded up."""
    return tl.sum(tl.where(tl.arange(0, sizes.shape[0]) < group, (sizes + (STEP - 1)) // STEP, 0).to(tl.int64))


@triton.jit
def locate_band(
    groups: Groups,
    band: tl.tensor,
    SLOTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A band of HEIGHT tokens: its group, first token, tokens left in the group, and first packed value and scale.

    Bands after the last group's all belong to group `groups.number`.
    """
    begins, sizes = group_extents(groups, SLOTS)
    finished = tl.cumsum((sizes + (HEIGHT - 1)) // HEIGHT, 0) <= band
    group = tl.sum((finished & (tl.arange(0, SLOTS) < groups.number)).to(tl.int32))
    done = (band - steps_before(sizes, group, HEIGHT)) * HEIGHT
    position, block = (
        steps_before(sizes, group, ALIGN) * ALIGN + done,
        steps_before(sizes, group, BLOCK) + done // BLOCK,
    )
    return group, entry(begins, group) + done, entry(sizes, group) - done, position, block
