"""Turns a checkpoint's dense entries into packed ones, which quantize in pieces as they are read."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxtensor._checkpoint.entries import Entry, Form, canonical_parts, check_finite
from mxtensor._checkpoint.schemes.base import Layout
from mxtensor._formats import FLOAT_DTYPES, Format
from mxtensor._layouts import Packed
from mxtensor._model.fused import sharing_sets
from mxtensor._model.naming import ModelMap
from mxtensor._ops import casts
from mxtensor._quantization.choice import Filter, Formats
from mxtensor._quantization.convert import Job, plan, streaming_rule
from mxtensor._quantization.fusion import covering_scale, with_global_scale
from mxtensor._tensor import BlockScaledTensor, with_activations

SAMPLE_VALUES = 1 << 16  # The error of a weight is measured on about this many of its values.


class Request(NamedTuple):
    """The arguments that `mxtensor.convert` would take."""

    format: Formats | None
    activations: Formats | None = None
    include: Filter = None
    exclude: Filter = None
    method: str | None = None


class Quantization:
    """Decides what becomes of each entry. `errors` fills as the new ones are read."""

    def __init__(self, entries: Mapping[str, Entry], names: ModelMap, request: Request, layout: Layout) -> None:
        self.sources, self.entries = entries, dict(entries)
        self.skipped: dict[str, str] = {}
        self.errors: dict[str, float] = {}
        self._quantized: set[str] = set()
        self._global_scale = cache(self._measure_group)
        self.names, self.request, self._layout = names, request, layout
        self._was_packed = any(entry.form.format for entry in entries.values())
        jobs, self._reasons = ([], {}) if request.format is None else plan(names.model, request.format, *request[1:4])
        self._jobs = {job.weight.name: job for job in jobs}
        for name, entry in entries.items():
            if len(entry.form.shape) >= 2:
                self._decide(name, entry)
        self._groups = {name: group for group in self._scale_groups() for name in group}
        for name, group in self._groups.items():
            if name not in self._quantized and self._quantized.intersection(group):
                entry = self.entries[name]
                self.entries[name] = replace(entry, read=partial(self._rescaled, entry, group))

    def _decide(self, name: str, entry: Entry) -> None:
        form, weight = entry.form, self.names.weight(name)
        job, axis = self._jobs.get(weight.name) if weight else None, self.names.input_axis(name, entry.form.shape)
        reason = self._skip_reason(name, form, job, axis)
        if reason is not None:
            if form.format is None:
                self.skipped[name] = reason
            return
        assert job is not None and axis is not None
        activations = form.activations if self.request.activations is None else job.activations
        if form.format == job.format:
            if activations != form.activations:
                form = form._replace(activations=activations, static_input=False)
                self.entries[name] = replace(entry, form=form, read=partial(_with_activations, entry, activations))
            return
        rule = streaming_rule(job.format, self.request.method) or job.format.default_rule
        form = Form(form.shape, form.dtype, job.format, axis, job.activations, False, rule)
        self.entries[name] = Entry(form, partial(self._quantize, name), entry.stored)
        self._quantized.add(name)

    def _scale_groups(self) -> list[tuple[str, ...]]:
        """The entries that end with one global scale."""
        stored_as: dict[str, list[str]] = {}
        shapes = {}
        for name, entry in self.entries.items():
            if entry.form.format and entry.form.format.has_global_scale and entry.form.values:
                stored_as.setdefault(self._layer_name(name), []).append(name)
                shapes[self._layer_name(name)] = entry.form.shape
        return [tuple(name for layer in layers for name in stored_as[layer]) for layers in sharing_sets(shapes)]

    def _layer_name(self, name: str) -> str:
        """The model's own, as `convert` goes by it. Each expert of a stack counts as a module."""
        place = self.names.place(name)
        if place is None:
            return name
        if place.slab is not None:
            block, _, leaf = place.name.rpartition(".")
            return f"{block}.{place.slab.expert}.{leaf}"
        return name if place.converter else place.name

    def _skip_reason(self, name: str, form: Form, job: Job | None, axis: int | None) -> str | None:
        weight = self.names.weight(name)
        if weight is None:
            return "not one of the model's weights"
        if job is None:
            return self._reasons.get(weight.name, "dense in the source")
        if reason := self._layout.leaves_dense(name, self.names.holds_experts(weight.name)):
            return reason
        if self._was_packed and form.format is None and self.request.include is None:
            return "left dense by the source; name it in include to convert it"
        if form.dtype not in FLOAT_DTYPES:
            return f"its dtype is {form.dtype}, not float32, bfloat16 or float16"
        if axis is None:
            return "transformers rearranges it on loading, so its input axis is not known"
        return "it is empty" if form.values == 0 else None

    def _pieces(self, name: str) -> Iterator[tuple[slice, Tensor]]:
        """Runs along the first dimension, and yields dense values with the blocked axis last."""
        source, form = self.sources[name], self.entries[name].form
        runs = form.pieces() if form.axis else [slice(None)]
        for rows, piece in zip(runs, source.pieces(runs), strict=True):
            piece = piece.dequantize(torch.float32) if isinstance(piece, BlockScaledTensor) else piece
            yield rows, piece.movedim(form.axis, -1).contiguous()

    def _measure_group(self, group: tuple[str, ...]) -> Tensor:
        """The global scale of matrices that servers fuse, or one for each matrix of such stacks."""
        new = [name for name in group if name in self._quantized]
        kept: list[Any] = [self.sources[name].read() for name in group if name not in self._quantized]
        maxima = []
        for name in new:
            per_row = torch.cat([casts.row_maxima(piece) for _, piece in self._pieces(name)])
            maxima.append(per_row.amax((-2, -1), keepdim=True))
        return covering_scale(maxima, kept, self.entries[new[0]].form.scale_rule)

    def _rescaled(self, entry: Entry, group: tuple[str, ...]) -> Tensor:
        q: Any = entry.read()
        return with_global_scale(q, self._global_scale(group))

    def _quantize(self, name: str) -> Tensor:
        form = self.entries[name].form
        q: Any = form.blank()
        if q._global_scale is not None:
            q._global_scale.copy_(self._global_scale(self._groups[name]))
        meter = ErrorMeter(form.values)
        for rows, piece in self._pieces(name):
            global_scale = None if q._global_scale is None else q._global_scale[rows]
            packed = casts.pack(piece, q.format, q._spec.scale_rule, global_scale)
            q._data[rows], q._scale[rows] = packed.data, packed.scale
            meter.add(piece, packed)
        check_finite(name, q)
        self.errors[name] = meter.error
        return q


def _with_activations(entry: Entry, activations: Format | None) -> Tensor:
    q: Any = entry.read()
    return with_activations(q, activations)


class ErrorMeter:
    """The norm of a weight's rounding error over the weight's own, from evenly spaced rows."""

    def __init__(self, values: int) -> None:
        self.stride = max(values // SAMPLE_VALUES, 1) | 1  # An odd one meets every place in a head.
        self.seen, self.noise, self.signal = 0, 0.0, 0.0

    def add(self, dense: Tensor, packed: Packed) -> None:
        rows = slice(-self.seen % self.stride, None, self.stride)
        dense = dense.flatten(0, -2)
        self.seen += len(dense)
        parts = [None if part is None else part.flatten(0, -2)[rows].contiguous() for part in packed[:3]]
        sample = dense[rows].double()
        decoded = casts.unpack(Packed(*parts, packed.format, packed.length), torch.float32)  # type: ignore[arg-type,call-arg]
        self.noise += math.fsum((sample - decoded).square().sum(-1).tolist())
        self.signal += math.fsum(sample.square().sum(-1).tolist())

    @property
    def error(self) -> float:
        return float(f"{math.sqrt(self.noise / self.signal):.4g}") if self.signal else 0.0


def rounding_error(dense: Tensor, q: BlockScaledTensor) -> float:
    meter = ErrorMeter(dense.numel())
    meter.add(dense.movedim(q.axis, -1), Packed(*canonical_parts(q)[:3], q.format, q.shape[q.axis]))
    return meter.error
