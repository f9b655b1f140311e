"""`mxtensor.convert`: packs a model's weights in place."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from mxtensor._formats import NVFP4, Format
from mxtensor._model.weights import find_weights
from mxtensor._quantization.choice import Filter, Formats, formats_by_name, skip_reasons
from mxtensor._quantization.fusion import move_to_global_scale
from mxtensor._quantization.jobs import Job, Lessons, scale_groups
from mxtensor._quantization.report import ConvertedWeight, Report, model_bytes
from mxtensor._tensor import BlockScaledTensor, quantize, with_activations

METHODS = ("rtn", "search", "gptq")
# Without data, and for any other format "rtn". docs/accuracy.md has the measurements behind this.
DEFAULT_METHODS = {NVFP4: "search"}


def convert(
    model: nn.Module,
    format: Formats,
    activations: Formats | None = None,
    include: Filter = None,
    exclude: Filter = None,
    method: str | None = None,
    calibration: Iterable[Any] | None = None,
    *,
    bits_per_weight: float | None = None,
) -> Report:
    """Replaces the model's weights with packed ones, one at a time, and reports on each.

    By default it takes linear layers, attention projections and experts. `include` replaces that
    choice and `exclude` narrows it. `format` and `activations` may map patterns to formats.

    `method` is "rtn", "search" or "gptq". It defaults to "gptq" given `calibration`, an iterable of tensors or
    of dicts of keyword arguments, and otherwise to the format's best without data. Calibration also fixes the
    scales of NVFP4 activations. `bits_per_weight` promotes the most sensitive layers to MXFP8, up to that mean size.
    """
    method = "gptq" if method is None and calibration is not None else checked_method(method)
    jobs, skipped = plan(model, format, activations, include, exclude)
    lessons = _learn(model, jobs, method, calibration, bits_per_weight)
    report = Report(model_bytes(model), skipped=skipped, notes=lessons.notes)
    for group in scale_groups(model, lessons.jobs):
        own_method = method or default_method(group.jobs[0].format)
        rule = None if own_method == "rtn" else "search"
        global_scale = group.global_scale(rule)
        if global_scale is not None:
            move_to_global_scale(group.packed, global_scale)
        for job in group.jobs:
            name = job.weight.name
            try:
                packed = lessons.packed.pop(name, None)
                if packed is None:
                    packed = quantize(job.weight.tensor, job.format, job.weight.axis, rule, global_scale)
                install(job, packed, report, lessons.methods.get(name, own_method), lessons.input_scales.get(name))
            except BaseException as error:
                error.add_note(
                    f"mxtensor.convert stopped at {name}. The model still works, with "
                    f"{len(report.converted)} weights packed; convert it again to finish."
                )
                raise
    report.bytes_after = model_bytes(model)
    return report


def checked_method(method: str | None) -> str | None:
    if method is not None and (not isinstance(method, str) or method.lower() not in METHODS):
        raise ValueError(f"unknown method {method!r}; choose from {', '.join(METHODS)}")
    return method and method.lower()


def default_method(format: Format) -> str:
    return DEFAULT_METHODS.get(format, "rtn")


def streaming_rule(format: str | Format, method: str | None) -> str | None:
    """The scale rule of a method that needs no data. None stands for the format's default, in both."""
    method = checked_method(method) or default_method(Format.named(format))
    if method == "gptq":
        raise ValueError("the gptq method needs calibration data; give some, or use the search method")
    return "search" if method == "search" else None


def _learn(
    model: nn.Module, jobs: list[Job], method: str | None, calibration: Iterable[Any] | None, bits: float | None
) -> Lessons:
    if calibration is None and method == "gptq":
        raise ValueError("the gptq method needs calibration data; give some, or use the search method")
    if calibration is None and bits is None:
        return Lessons(jobs)
    if method != "gptq" and bits is None and jobs and all(job.activations != NVFP4 for job in jobs):
        raise ValueError(
            f"the {method} method uses calibration data only for nvfp4 activations or a size budget; "
            "leave it out, or use the gptq method"
        )
    from mxtensor._quantization.calibration.calibrate import calibrate

    return calibrate(model, jobs, method == "gptq", calibration, bits)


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


def install(
    job: Job, packed: BlockScaledTensor, report: Report, method: str = "rtn", input_scale: Tensor | None = None
) -> None:
    """Puts `packed` in the job's weight's place, and records it."""
    weight = job.weight
    if not packed.is_meta and (packed._scale == job.format.scale.nan_code).any():
        report.skipped[weight.name] = "it holds NaN or infinity, which would spread over whole blocks"
        return
    if job.activations is not None and packed.activations is None:
        packed = with_activations(packed, job.activations, input_scale)
    activations = job.activations.name if job.activations else None
    record = ConvertedWeight(
        tuple(packed.shape), job.format.name, activations, weight.tensor.nbytes, packed.nbytes, method
    )
    weight.replace(packed)
    report.converted[weight.name] = record
