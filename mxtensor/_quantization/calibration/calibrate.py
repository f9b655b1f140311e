"""Everything that a conversion learns before it changes any weight. The jobs take it in."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mxtensor._backends.reference import global_scale_for
from mxtensor._formats import Format, takes_static_scale
from mxtensor._model.families import without_expert_number
from mxtensor._model.fused import fused_keys
from mxtensor._progress import progress
from mxtensor._quantization.calibration.budget import promote
from mxtensor._quantization.calibration.gptq import Gptq
from mxtensor._quantization.calibration.observer import Observer, Sighting
from mxtensor._quantization.calibration.running import Call, checked_batches, evaluating
from mxtensor._quantization.calibration.statistics import FEWEST_TOKENS, largest_input, token_emphasis
from mxtensor._quantization.plan import Job

# Inputs clip beyond this multiple of the largest seen. It costs one of E4M3's eighteen binades.
HEADROOM = 2.0


def calibrate(
    model: nn.Module, jobs: list[Job], calibration: Iterable[Any] | None, bits_per_weight: float | None
) -> None:
    if jobs and bits_per_weight is None and not any(uses_data(job.method, job.activations) for job in jobs):
        raise ValueError(
            f"the {jobs[0].method} method uses calibration data only for activations with a static scale, "
            "such as nvfp4 or fp8, or a size budget; leave it out, or use the gptq method"
        )
    batches = [] if calibration is None else checked_batches(calibration, model)
    with evaluating(model):
        if bits_per_weight is not None:
            promote(model, jobs, bits_per_weight, batches)
        usable = [job for job in jobs if batches and job.weight.tensor.numel()]
        static = [job for job in usable if takes_static_scale(job.activations)]
        if any(job.method == "gptq" for job in usable):
            Gptq(model, usable, batches).run()
        elif static:
            watch_inputs(model, static, batches)
    fix_input_scales(static)


def uses_data(method: str, activations: Format | None) -> bool:
    return method == "gptq" or takes_static_scale(activations)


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
