"""Finds the largest input of each weight whose activations take a static scale, in the unrounded model."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from mxtensor._formats import takes_static_scale
from mxtensor._model.families import without_expert_number
from mxtensor._progress import progress
from mxtensor._quantization.calibration.block import Block
from mxtensor._quantization.calibration.observer import Observer, Sighting
from mxtensor._quantization.calibration.statistics import FEWEST_TOKENS, largest_input
from mxtensor._quantization.plan import Job


class InputRanges:
    label = "activations"

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._jobs = {job.name: job for job in jobs if takes_static_scale(job.activations)}

    def check(self) -> None:
        if self._jobs and max(job.rows_met for job in self._jobs.values()) < FEWEST_TOKENS:
            raise ValueError(
                f"the calibration data is too short: no weight met {FEWEST_TOKENS} tokens, or rows of input; give more"
            )

    def process(self, block: Block) -> None:
        weights = [job.weight for job in block.jobs if job.name in self._jobs]
        ticks = iter(() if block.in_chain else progress(block.work.batches, self.label, "batch"))

        def run(batch: int) -> Any:
            next(ticks, None)
            call = block.calls[batch]
            with Observer(weights, partial(self._notice, block.work.emphasis[batch])):
                return call.run(block.module)

        if weights or block.in_chain or block.watchers:
            block.finish(run)
            next(ticks, None)

    def _notice(self, emphasis: Tensor | None, sighting: Sighting) -> None:
        job = self._jobs[sighting.name]
        routed = list(sighting.inputs) != [0] or not sighting.whole or without_expert_number(job.name) != job.name
        for rows in sighting.inputs.values():
            job.largest_input = max(job.largest_input, largest_input(rows, None if routed else emphasis))
            job.rows_met += len(rows)
