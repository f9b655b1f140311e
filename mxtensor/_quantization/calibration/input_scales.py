"""Static scales for the activations whose format can take one."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from mxtensor._backends.reference import global_scale_for
from mxtensor._model.families import without_expert_number
from mxtensor._model.fused import fused_keys
from mxtensor._quantization.calibration.observer import Observer, Sighting
from mxtensor._quantization.calibration.progress import progress
from mxtensor._quantization.calibration.running import Call
from mxtensor._quantization.calibration.statistics import FEWEST_TOKENS, largest_input, token_emphasis
from mxtensor._quantization.plan import Job

# Inputs clip beyond this multiple of the largest seen. It costs one of E4M3's eighteen binades.
HEADROOM = 2.0


def watch_inputs(model: nn.Module, jobs: Sequence[Job], batches: Sequence[Call]) -> None:
    """Finds each job's largest input."""
    by_name = {job.name: job for job in jobs}
    rows_seen = dict.fromkeys(by_name, 0)

    def notice(emphasis: Tensor | None, sighting: Sighting) -> None:
        job = by_name[sighting.name]
        routed = list(sighting.inputs) != [0] or not sighting.whole or without_expert_number(job.name) != job.name
        for rows in sighting.inputs.values():
            job.largest_input = max(job.largest_input, largest_input(rows, None if routed else emphasis))
            rows_seen[job.name] += len(rows)

    for batch in progress(batches, "activations", "batch"):
        with Observer((job.weight for job in jobs), partial(notice, token_emphasis(batch.token_mask()))):
            batch.run(model)
    if max(rows_seen.values()) < FEWEST_TOKENS:
        raise ValueError(
            f"the calibration data is too short: no weight met {FEWEST_TOKENS} tokens, or rows of input; give more"
        )


def fix_input_scales(jobs: Sequence[Job]) -> None:
    """Fused projections share a scale, and so do a layer's experts, which covers those that no token reached."""
    fused = fused_keys(without_expert_number(job.name) for job in jobs)
    groups = {job: fused[without_expert_number(job.name)] for job in jobs}
    maxima = dict.fromkeys(groups.values(), 0.0)
    for job, group in groups.items():
        maxima[group] = max(maxima[group], job.largest_input)
    for job, group in groups.items():
        if maxima[group] > 0:
            largest = torch.tensor(maxima[group], dtype=torch.float32)
            job.input_scale = global_scale_for(largest, None, job.activations) * HEADROOM  # type: ignore[arg-type]
        else:
            job.notes.append("met no input but zeros, so its activation scale stays dynamic")
