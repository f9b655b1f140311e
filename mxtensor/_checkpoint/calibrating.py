"""The conversions that need the whole model in memory: those with calibration data or a size budget."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from mxtensor._checkpoint.entries import Entry
from mxtensor._checkpoint.files.folders import Location
from mxtensor._checkpoint.files.tokenizer import load_tokenizer
from mxtensor._checkpoint.loading import load_model
from mxtensor._checkpoint.source import Checkpoint
from mxtensor._checkpoint.streaming import ErrorMeter, Quantization
from mxtensor._formats import takes_static_scale
from mxtensor._model.naming import ModelMap
from mxtensor._quantization.calibration.text import calibration_batches
from mxtensor._quantization.convert import carry_out
from mxtensor._quantization.plan import Plan
from mxtensor._tensor import BlockScaledTensor

Calibration = Iterable[Any] | Location | Callable[[Any, Any], Iterable[Any]]


def from_text(calibration: Calibration | None, encoding: str | None) -> Calibration | None:
    """Turns a file's name, or "self", into the function that gives its batches."""
    if isinstance(calibration, (str, os.PathLike)):
        return partial(calibration_batches, os.fspath(calibration), encoding=encoding)
    if encoding is not None:
        raise ValueError("encoding is that of a calibration file; give the file's name too, or leave it out")
    return calibration


def as_if_calibrated(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """The forms that calibration will give, for checking a request before the slow part."""
    return {
        name: replace(entry, form=entry.form._replace(static_input=takes_static_scale(entry.form.activations)))
        for name, entry in entries.items()
    }


def convert_in_memory(
    checkpoint: Checkpoint, work: Quantization, calibration: Any, bits_per_weight: float | None, device: Any
) -> None:
    """Runs the jobs of `work` on the loaded model, and puts its packed weights in the place of the planned entries."""
    model = load_model(replace(checkpoint, notes=[]), None, device)
    if callable(calibration):
        calibration = calibration(model, load_tokenizer(checkpoint.folder or checkpoint.path, model.config))
    weights, taken = ModelMap(model).weights, set(work.jobs.values())
    jobs = [job for job in work.plan.jobs if job in taken]
    for job in jobs:
        job.weight = weights[job.name]  # It was the skeleton's.
    report = carry_out(model, Plan(jobs, {}), calibration, bits_per_weight)
    if name := min(report.skipped, default=None):
        raise ValueError(f"cannot quantize {name}, since {report.skipped[name]}; exclude it to leave it dense")
    checkpoint.notes += [f"{name}: {note}" for name, note in report.notes.items()]
    _take_weights(model, work)


def _take_weights(model: nn.Module, work: Quantization) -> None:
    """The source's names are kept, so each is looked up in the converted model."""
    packed = ModelMap(model)
    places = {name: place for name in work.jobs if (place := work.names.place(name))}
    stored = packed.stored_tensors() if any(place.converter for place in places.values()) else ()
    reverted = {(p.name, p.pattern): tensor for name, tensor in stored if (p := packed.place(name))}
    for name, place in places.items():
        q = reverted[place.name, place.pattern] if place.converter else packed.tensors[place.name].detach()
        q = q if place.slab is None else place.slab.of(q)
        work.entries[name] = Entry.of(q)
        if isinstance(q, BlockScaledTensor):
            meter = ErrorMeter(q.numel())
            meter.add(work.sources[name].read().to(q.device), q)
            work.errors[name] = meter.error
