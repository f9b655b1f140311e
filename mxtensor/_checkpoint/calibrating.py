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
from mxtensor._checkpoint.streaming import Quantization, rounding_error
from mxtensor._formats import NVFP4
from mxtensor._model.naming import ModelMap
from mxtensor._quantization.convert import convert
from mxtensor._tensor import BlockScaledTensor

Calibration = Iterable[Any] | Location | Callable[[Any, Any], Iterable[Any]]


def from_text(calibration: Calibration | None, encoding: str | None) -> Calibration | None:
    """Turns a file's name, or "self", into the function that gives its batches."""
    if not isinstance(calibration, (str, os.PathLike)):
        if encoding is not None:
            raise ValueError("encoding is that of a calibration file; give the file's name too, or leave it out")
        return calibration
    from mxtensor._quantization.calibration.text import calibration_batches

    return partial(calibration_batches, os.fspath(calibration), encoding=encoding)


def as_if_calibrated(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """The forms that calibration will give, for checking a request before the slow part."""
    return {
        name: replace(entry, form=entry.form._replace(static_input=entry.form.activations == NVFP4))
        for name, entry in entries.items()
    }


def convert_in_memory(
    checkpoint: Checkpoint,
    work: Quantization,
    method: str | None,
    calibration: Any,
    bits_per_weight: float | None,
    device: Any,
) -> None:
    """Converts the loaded model, and puts its packed weights in the place of those that `work` planned."""
    planned = {weight.name for name, e in work.entries.items() if e.form.format and (weight := work.names.weight(name))}
    model = load_model(replace(checkpoint, notes=[]), None, device)
    if callable(calibration):
        calibration = calibration(model, load_tokenizer(checkpoint.folder or checkpoint.path, model.config))

    def is_planned(layer: str) -> bool:
        return layer in planned or f"{layer}.weight" in planned

    format, activations = work.request[:2]
    assert format is not None
    report = convert(model, format, activations, is_planned, None, method, calibration, bits_per_weight=bits_per_weight)
    if failed := sorted(planned - report.converted.keys()):
        raise ValueError(
            f"cannot quantize {failed[0]}, since {report.skipped[failed[0]]}; exclude it to leave it dense"
        )
    checkpoint.notes += [f"{name}: {note}" for name, note in report.notes.items()]
    _take_weights(model, work)


def _take_weights(model: nn.Module, work: Quantization) -> None:
    """The source's names are kept, so each is looked up in the converted model."""
    packed = ModelMap(model)
    places = {name: place for name, e in work.entries.items() if e.form.format and (place := work.names.place(name))}
    reverted = {}
    if any(place.converter for place in places.values()):
        reverted = {
            (p.name, p.pattern): tensor for name, tensor in packed.stored_tensors() if (p := packed.place(name))
        }
    for name, place in places.items():
        q = reverted[place.name, place.pattern] if place.converter else packed.tensors[place.name].detach()
        q = q if place.slab is None else place.slab.of(q)
        work.entries[name] = Entry.of(q)
        if isinstance(q, BlockScaledTensor):
            work.errors[name] = rounding_error(work.sources[name].read().to(q.device), q)
