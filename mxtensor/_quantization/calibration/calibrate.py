"""Everything that a conversion learns before it changes any weight. The jobs take it in."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

from mxtensor._formats import Format, takes_static_scale
from mxtensor._quantization.calibration.budget import promote
from mxtensor._quantization.calibration.gptq import Gptq
from mxtensor._quantization.calibration.input_scales import fix_input_scales, watch_inputs
from mxtensor._quantization.calibration.running import checked_batches, evaluating
from mxtensor._quantization.plan import Job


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
