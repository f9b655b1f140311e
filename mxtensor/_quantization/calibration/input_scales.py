"""Static global scales for NVFP4 activations."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from mxtensor._backends.reference import global_scale_for
from mxtensor._model.fused import fused_keys
from mxtensor._quantization.calibration.observer import Observer, Sighting
from mxtensor._quantization.calibration.progress import progress
from mxtensor._quantization.calibration.running import Call
from mxtensor._quantization.calibration.statistics import FEWEST_TOKENS, largest_input, token_emphasis
from mxtensor._quantization.jobs import Job, without_expert_number

# Inputs clip beyond this multiple of the largest seen. It costs one of the block scales' eighteen binades.
HEADROOM = 2.0


def largest_inputs(model: nn.Module, jobs: Sequence[Job], batches: Sequence[Call]) -> dict[str, float]:
    largest = dict.fromkeys((job.weight.name for job in jobs), 0.0)
    rows_seen = dict.fromkeys(largest, 0)

    def notice(emphasis: Tensor | None, sighting: Sighting) -> None:
        name = sighting.name
        routed = list(sighting.inputs) != [0] or not sighting.whole or without_expert_number(name) != name
        for rows in sighting.inputs.values():
            largest[name] = max(largest[name], largest_input(rows, None if routed else emphasis))
            rows_seen[name] += len(rows)

    for batch in progress(batches, "activations", "batch"):
        with Observer((job.weight for job in jobs), partial(notice, token_emphasis(batch.token_mask()))):
            batch.run(model)
    if max(rows_seen.values()) < FEWEST_TOKENS:
        raise ValueError(
            f"the calibration data is too short: no weight met {FEWEST_TOKENS} tokens, or rows of input; give more"
        )
    return largest


def static_scales(jobs: Sequence[Job], largest: dict[str, float]) -> dict[str, Tensor]:
    """A scale for each weight whose group met an input other than zero.

    Fused projections share one, and so do a layer's experts, which covers those that calibration never reached.
    """
    fused = fused_keys(without_expert_number(job.weight.name) for job in jobs)
    groups = {job.weight.name: fused[without_expert_number(job.weight.name)] for job in jobs}
    maxima = dict.fromkeys(groups.values(), 0.0)
    for name, group in groups.items():
        maxima[group] = max(maxima[group], largest.get(name, 0.0))
    return {
        name: global_scale_for(torch.tensor(maxima[group], dtype=torch.float32)) * HEADROOM
        for name, group in groups.items()
        if maxima[group] > 0
    }
