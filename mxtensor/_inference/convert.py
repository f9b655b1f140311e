"""`mxtensor.convert`: packs a model's weights in place."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mxtensor._backends.reference import global_scale_for
from mxtensor._formats import Format
from mxtensor._inference.choice import Filter, Formats, formats_by_name, skip_reasons
from mxtensor._inference.report import ConvertedWeight, Report, model_bytes
from mxtensor._inference.weights import Weight, find_weights, fused_group
from mxtensor._ops import casts
from mxtensor._tensor import BlockScaledTensor, quantize, with_activations

METHODS = ("rtn",)


class Job(NamedTuple):
    """A weight, and what it is to become."""

    weight: Weight
    format: Format
    activations: Format | None


def convert(
    model: nn.Module,
    format: Formats,
    activations: Formats | None = None,
    include: Filter = None,
    exclude: Filter = None,
    method: str | None = None,
    calibration: Iterable[Any] | None = None,
) -> Report:
    """Replaces the model's weights with packed ones, one at a time, and reports on each.

    By default it takes linear layers, attention projections and experts. `include` replaces that
    choice and `exclude` narrows it. `format` and `activations` may map patterns to formats.
    """
    if method not in (None, *METHODS):
        raise ValueError(f"unknown method {method!r}; choose from {', '.join(METHODS)}")
    if calibration is not None:
        raise ValueError("the rtn method takes no calibration data; leave it out")
    jobs, skipped = plan(model, format, activations, include, exclude)
    report = Report(model_bytes(model), skipped=skipped)
    for group in fused_jobs(jobs):
        global_scale = shared_global_scale([job.weight.tensor for job in group]) if len(group) > 1 else None
        for job in group:
            try:
                install(job, quantize(job.weight.tensor, job.format, job.weight.axis, None, global_scale), report)
            except BaseException as error:
                error.add_note(
                    f"mxtensor.convert stopped at {job.weight.name}. The model still works, with "
                    f"{len(report.converted)} weights packed; convert it again to finish."
                )
                raise
    report.bytes_after = model_bytes(model)
    return report


def plan(
    model: nn.Module, format: Formats, activations: Formats | None, include: Filter, exclude: Filter
) -> tuple[list[Job], dict[str, str]]:
    """The weights to convert, and the reasons for the rest. It checks every argument and changes nothing."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert takes an nn.Module, not {type(model).__name__}; for one tensor use mxtensor.quantize")
    if format is None:
        raise TypeError("convert needs a format, such as 'nvfp4'")
    weights = find_weights(model)
    names = [use.name for weight in weights for use in weight.uses]
    formats, inputs = formats_by_name("format", format, names), formats_by_name("activations", activations, names)
    skipped, jobs = skip_reasons(weights, include, exclude), []
    for weight in weights:
        if weight.name in skipped:
            continue
        chosen = next(filter(None, (formats[use.name] for use in weight.uses)), None)
        if chosen is None:
            skipped[weight.name] = "no pattern gives it a format"
        else:
            jobs.append(Job(weight, chosen, next(filter(None, (inputs[use.name] for use in weight.uses)), None)))
    return jobs, skipped


def fused_jobs(jobs: Iterable[Job]) -> list[list[Job]]:
    """Groups the NVFP4 matrices that servers fuse, so that exporting them never rounds again."""
    groups: dict[str, list[Job]] = {}
    for job in jobs:
        fusable = job.format.has_global_scale and job.weight.tensor.dim() == 2
        groups.setdefault(fused_group(job.weight.name) if fusable else job.weight.name, []).append(job)
    return list(groups.values())


def shared_global_scale(tensors: Sequence[Tensor], rule: str | None = None) -> Tensor | None:
    maxima = [
        casts.row_maxima(tensor.detach()).max().cpu() for tensor in tensors if tensor.numel() and not tensor.is_meta
    ]
    return global_scale_for(torch.stack(maxima).max(), rule) if maxima else None


def install(job: Job, packed: BlockScaledTensor, report: Report) -> None:
    """Puts `packed` in the job's weight's place, and records it."""
    weight = job.weight
    if not packed.is_meta and (packed._scale == job.format.scale.nan_code).any():
        report.skipped[weight.name] = "it holds NaN or infinity, which would spread over whole blocks"
        return
    if job.activations is not None and packed.activations is None:
        packed = with_activations(packed, job.activations)
    activations = job.activations and job.activations.name
    record = ConvertedWeight(tuple(packed.shape), job.format.name, activations, weight.tensor.nbytes, packed.nbytes)
    weight.replace(packed)
    report.converted[weight.name] = record
