"""`mxtensor.convert`: runs a plan on a model's own weights, in place."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from mxtensor._formats import Format
from mxtensor._model.connection import connect
from mxtensor._model.kv_cache import without_cache_scales
from mxtensor._model.memory import release_file_pages
from mxtensor._model.offload import Offload, check_not_in_groups
from mxtensor._model.weights import Weight, find_weights
from mxtensor._quantization.choice import Filter, Formats
from mxtensor._quantization.packing import Packer
from mxtensor._quantization.plan import Job, Plan, Request, checked_method, plan
from mxtensor._quantization.report import ConvertedWeight, Report, model_bytes
from mxtensor._runtime.fuse import fuse
from mxtensor._tensor import with_activations

if TYPE_CHECKING:
    from mxtensor._quantization.calibration.block import Steps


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
    head: str | Format | None = None,
    smooth: bool = False,
) -> Report:
    """Replaces the model's weights with packed ones, one at a time, and reports on each.

    Args:
        model: Any module. It is changed in place.
        format: The weights' format, or a mapping from patterns to formats, where the first match wins.
        activations: Also quantize each layer's input to this format, at every call. It may be a mapping too.
        include: The layers to take, in place of linear layers, attention projections and experts: globs over
            their names, or a predicate of `(name)` or `(name, module)`.
        exclude: The layers to leave alone, given in the same way.
        method: "rtn", "search" or "gptq". By default "gptq" given `calibration`, and otherwise the format's best
            without data.
        calibration: Batches to run the model on: tensors, or dicts of keyword arguments. They also fix the scales
            of nvfp4, fp8 and fp8_tensor activations.
        bits_per_weight: Promote the most sensitive layers to MXFP8, up to this mean size.
        head: Pack the output head too, and an embedding that is tied to it, in this format. Its input is left alone.
        smooth: Move each channel's range from the activations into the weights, which makes quantized activations
            more accurate. It needs `calibration`. Norms change too, and the original's adapters no longer fit.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert takes an nn.Module, not {type(model).__name__}; for one tensor use mxtensor.quantize")
    if format is None:
        raise TypeError("convert needs a format, such as 'nvfp4'")
    request = Request(format, activations, include, exclude, checked_method(method, calibration is not None), head)
    steps = smoothing_steps(calibration is not None) if smooth else None
    return carry_out(model, plan(model, request), calibration, bits_per_weight, steps)


def smoothing_steps(has_data: bool) -> Steps:
    from mxtensor._quantization.calibration.block import Steps
    from mxtensor._quantization.calibration.smoothing import smooth

    if not has_data:
        raise ValueError("smoothing measures the activations, so it needs calibration data; give some, or leave it out")
    return Steps(transforms=[smooth])


def carry_out(
    model: nn.Module,
    planned: Plan,
    calibration: Iterable[Any] | None = None,
    bits_per_weight: float | None = None,
    steps: Steps | None = None,
) -> Report:
    check_not_in_groups(model)
    offload = Offload(model)
    reason = "it holds NaN or infinity, which would spread over whole blocks"
    spoiled = {job.name: reason for job in planned.jobs if not is_finite(job.weight, offload)}
    jobs = [job for job in planned.jobs if job.name not in spoiled]
    changes: list[tuple[Weight, Tensor]] = []
    notes: dict[str, str] = {}
    if calibration is not None or bits_per_weight is not None:
        if offload.of(job.weight for job in jobs):
            raise ValueError(
                "calibration and bits_per_weight need the weights in memory, and some of this model's are offloaded; "
                "load it without offloading, or convert it without them"
            )
        from mxtensor._quantization.calibration.block import Steps
        from mxtensor._quantization.calibration.calibrate import calibrate

        changes, notes = calibrate(model, jobs, calibration, bits_per_weight, steps or Steps())
    notes |= {job.name: "; ".join(job.notes) for job in jobs if job.notes}
    notes |= without_cache_scales(model) if jobs else {}
    report = Report(model_bytes(model), skipped=planned.skipped | spoiled, notes=notes)
    packer = Packer.in_module(model, jobs)
    weights = {weight.name: weight for weight in find_weights(model)}

    def with_its_group(*names: str) -> Any:
        return offload.fetched(weights[member] for name in names for member in packer.groups.get(name, [name]))

    with with_its_group(*packer.neighbours):
        packer.rescale_in(model, packer.neighbours)
    connect(model)
    if steps is not None and steps.transforms:
        report.converted = _install_together(jobs, changes, packer)
    for job in (job for job in jobs if job.name not in report.converted):
        try:
            with with_its_group(job.name):
                report.converted[job.name] = _install(job, packer)
        except BaseException as error:
            error.add_note(
                f"mxtensor.convert stopped at {job.name}. The model still works, with "
                f"{len(report.converted)} weights packed; convert it again to finish."
            )
            raise
    report.bytes_after = model_bytes(model)
    report.fused = fuse(model)
    return report


def is_finite(weight: Weight, offload: Offload) -> bool:
    with offload.fetched([weight]):
        tensor = weight.tensor.detach()
    # The sum is far quicker, but may overflow.
    finite = tensor.is_meta or bool(tensor.sum().isfinite() or tensor.isfinite().all())
    release_file_pages(tensor)
    return finite


def _install_together(
    jobs: Sequence[Job], changes: Sequence[tuple[Weight, Tensor]], packer: Packer
) -> dict[str, ConvertedWeight]:
    """All or nothing, since a transformed weight is wrong without the others that were changed with it."""
    with ExitStack() as undo:
        for weight in (*(job.weight for job in jobs), *(weight for weight, _ in changes)):
            for use in weight.uses:
                undo.callback(setattr, use.module, use.attribute, weight.tensor)
        converted = {job.name: _install(job, packer) for job in jobs}
        for weight, tensor in changes:
            parameter = nn.Parameter(tensor.detach(), weight.tensor.requires_grad)
            for use in weight.uses:
                setattr(use.module, use.attribute, parameter)
        undo.pop_all()
    return converted


def _install(job: Job, packer: Packer) -> ConvertedWeight:
    packed = with_activations(
        packer.whole(job.name) if job.packed is None else job.packed, job.activations, job.input_scale
    )
    record = ConvertedWeight.of(packed, job.weight.tensor.nbytes, packed.nbytes, job.method)
    job.weight.replace(packed)
    job.packed = None  # The model may hold it in another layout.
    return record
