"""Everything that a conversion learns before it changes any weight. The jobs take it in."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from mxtensor._backends.reference import global_scale_for
from mxtensor._formats import Format, takes_static_scale
from mxtensor._model.families import without_expert_number
from mxtensor._model.fused import fused_keys
from mxtensor._quantization.calibration.block import Change, Steps, Work
from mxtensor._quantization.calibration.budget import promote
from mxtensor._quantization.calibration.gptq import Gptq
from mxtensor._quantization.calibration.loop import Loop
from mxtensor._quantization.calibration.openers import openers
from mxtensor._quantization.calibration.ranges import InputRanges
from mxtensor._quantization.calibration.running import Call, checked_batches, evaluating
from mxtensor._quantization.calibration.store import Store
from mxtensor._quantization.calibration.structure import Facts, Structure
from mxtensor._quantization.calibration.tracing import find_structure
from mxtensor._quantization.plan import Job

# Inputs clip beyond this multiple of the largest seen. It costs one of E4M3's eighteen binades.
HEADROOM = 2.0


class Findings(NamedTuple):
    """What no job can hold: new values for parameters that stay dense, and notes by name."""

    changes: list[Change]
    notes: dict[str, str]


def calibrate(
    model: nn.Module, jobs: list[Job], calibration: Iterable[Any] | None, bits_per_weight: float | None, steps: Steps
) -> Findings:
    """For a model in memory, which stays as it is."""
    check_data_is_used(jobs, bits_per_weight, steps)
    batches = [] if calibration is None else checked_batches(calibration, model)
    with evaluating(model):
        if bits_per_weight is not None:
            promote(model, jobs, bits_per_weight, batches)
        findings = run_blocks(model, jobs, batches, steps, Store())
    if batches:
        fix_input_scales(jobs)
    return findings


def check_data_is_used(jobs: Sequence[Job], bits_per_weight: float | None, steps: Steps) -> None:
    if jobs and bits_per_weight is None and not _needs_a_pass(jobs, steps):
        raise ValueError(
            f"the {jobs[0].method} method uses calibration data only for activations with a static scale, "
            "such as nvfp4 or fp8, or a size budget; leave it out, or use the gptq method"
        )


def run_blocks(model: nn.Module, jobs: Sequence[Job], batches: Sequence[Call], steps: Steps, store: Store) -> Findings:
    """The model must be `evaluating`."""
    jobs = [job for job in jobs if job.weight.tensor.numel()]
    if not batches or not _needs_a_pass(jobs, steps):
        return Findings([], {})
    solves = any(job.method == "gptq" for job in jobs)
    if solves or steps.transforms or store.keeps_blocks:
        structure = find_structure(model, jobs, batches[0], store)
    else:
        structure = Structure(model, [], Facts())
    added = openers(model, batches) if solves or steps.transforms else []
    work = Work(model, jobs, [*batches, *added], store.shelf, structure, len(added))
    Loop(work, Gptq(jobs) if solves else InputRanges(jobs), steps, store).run()
    return Findings(work.changes, work.notes)


def _needs_a_pass(jobs: Sequence[Job], steps: Steps) -> bool:
    return any(steps) or any(uses_data(job.method, job.activations) for job in jobs)


def uses_data(method: str, activations: Format | None) -> bool:
    return method == "gptq" or takes_static_scale(activations)


def fix_input_scales(jobs: Sequence[Job]) -> None:
    """Fused projections share a scale, and so do a layer's experts, which covers those that no token reached."""
    jobs = [job for job in jobs if takes_static_scale(job.activations) and job.weight.tensor.numel()]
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
