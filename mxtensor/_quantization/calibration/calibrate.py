"""Everything that a conversion learns before it changes any weight."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

from mxtensor._quantization.calibration.budget import promote
from mxtensor._quantization.calibration.gptq import Gptq
from mxtensor._quantization.calibration.input_scales import largest_inputs, static_scales
from mxtensor._quantization.calibration.running import checked_batches, evaluating
from mxtensor._quantization.calibration.statistics import FEWEST_TOKENS
from mxtensor._quantization.jobs import Job, Lessons


def calibrate(
    model: nn.Module, jobs: list[Job], use_gptq: bool, calibration: Iterable[Any] | None, bits_per_weight: float | None
) -> Lessons:
    batches = None if calibration is None else checked_batches(calibration, model)
    with evaluating(model):
        lessons = Lessons(jobs if bits_per_weight is None else promote(model, jobs, bits_per_weight, batches))
        usable = [job for job in lessons.jobs if batches and job.weight.tensor.numel()]
        static = [job for job in usable if job.activations is not None and job.activations.has_global_scale]
        largest: dict[str, float] = {}
        if use_gptq and batches and (finite := [job for job in usable if job.weight.tensor.isfinite().all()]):
            gptq = Gptq(model, finite, batches)
            gptq.run()
            largest, lessons.packed = gptq.largest_inputs, gptq.packed
            _note_starved(gptq, lessons)
        elif batches and static:
            largest = largest_inputs(model, static, batches)
    lessons.input_scales = static_scales(static, largest)
    for name in (job.weight.name for job in static if job.weight.name not in lessons.input_scales):
        lessons.note(name, "met no input but zeros, so its activation scale stays dynamic")
    return lessons


def _note_starved(gptq: Gptq, lessons: Lessons) -> None:
    for name, experts in gptq.starved.items():
        subject = f"expert{'s' * (len(experts) > 1)} {', '.join(map(str, experts))} " * (gptq.packed[name].dim() == 3)
        lessons.note(name, f"{subject}met fewer than {FEWEST_TOKENS} calibration tokens, and fell back to search")
        if gptq.is_wholly_starved(name):
            lessons.methods[name] = "search"
