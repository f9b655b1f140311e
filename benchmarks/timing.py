"""Times several contenders side by side, so that a noisy machine slows them alike."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Mapping
from itertools import cycle

import torch

from mxtensor._quantization.report import format_table

CACHE_BYTES = 200 << 20  # Rotating through this much keeps weights out of any last-level cache.
SAMPLE_SECONDS = 0.02

Timer = Callable[[], float]  # Takes one sample, in milliseconds a call.


def timer(function: Callable[[], object]) -> Timer:
    function()
    start = time.perf_counter()
    function()
    calls = math.ceil(SAMPLE_SECONDS / (time.perf_counter() - start))

    def sample() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            function()
        return (time.perf_counter() - start) / calls * 1e3

    return sample


def rotating(function: Callable[[torch.Tensor], object], copies: list[torch.Tensor]) -> Timer:
    weights = cycle(copies)
    return timer(lambda: function(next(weights)))


def copies_past_the_cache(weight: torch.Tensor) -> list[torch.Tensor]:
    return [weight.clone() for _ in range(math.ceil(CACHE_BYTES / weight.nbytes))]


def side_by_side(timers: Mapping[str, Timer], rounds: int = 7) -> dict[str, float]:
    """The median of each one's samples, which are taken in turns."""
    samples = [[sample() for sample in timers.values()] for _ in range(rounds)]
    return dict(zip(timers, map(statistics.median, zip(*samples, strict=True)), strict=True))


def print_table(title: str, rows: list[list[object]]) -> None:
    def show(cell: object) -> str:
        return format(cell, ".3g" if cell < 100 else ".0f") if isinstance(cell, float) else str(cell)

    print(f"\n{title}\n{format_table([list(map(show, row)) for row in rows])}", flush=True)
