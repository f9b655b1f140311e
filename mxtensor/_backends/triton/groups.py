"""Device functions that find a group's place from the offsets, which the host never reads."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mxtensor._backends.triton.launch import varying
from mxtensor._layouts import divide_up


@varying("number", "tokens")
class Groups(NamedTuple):
    offsets: Any
    number: Any
    tokens: Any


def describe_groups(offsets: Tensor, tokens: int) -> tuple[Groups, int]:
    """The kernel's argument, and a vector length with room for the group of tokens past the last offset.

    A sum over a whole warp is one instruction, so the length is at least 32.
    """
    return Groups(offsets, len(offsets), tokens), max(triton.next_power_of_2(len(offsets) + 1), 32)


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
    steps = (sizes.to(tl.uint32) + (STEP - 1)) // STEP  # Unsigned, so that bad offsets cannot make the sum negative.
    return tl.sum(tl.where(tl.arange(0, sizes.shape[0]) < group, steps, 0)).to(tl.int64)


@triton.jit
def locate_band(
    groups: Groups,
    band: tl.tensor,
    SLOTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A band of up to HEIGHT tokens: its group, first token, count of tokens, and first packed value and scale.

    A group's first band follows from its own offset, so no running sum delays the loads. The price is up to one
    empty band a group. Bands after the last group's all belong to group `groups.number`.
    """
    begins, sizes = group_extents(groups, SLOTS)
    index = tl.arange(0, SLOTS)
    group = tl.max(tl.where((begins // HEIGHT + index <= band) & (index <= groups.number), index, 0))
    begin = entry(begins, group)
    done = (band - group - begin // HEIGHT).to(tl.int64) * HEIGHT
    tokens = tl.minimum(tl.maximum(entry(sizes, group) - done, 0), HEIGHT).to(tl.int32)
    position = steps_before(sizes, group, ALIGN) * ALIGN + done
    return group, begin + done, tokens, position, steps_before(sizes, group, BLOCK) + done // BLOCK
