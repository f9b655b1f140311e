"""Runs a plan on a checkpoint. Its entries become packed ones, which quantize in pieces as they are read."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mxtensor._checkpoint.entries import Entry, Form, check_finite
from mxtensor._checkpoint.experts import join_experts
from mxtensor._checkpoint.schemes.base import Layout
from mxtensor._formats import FLOAT_DTYPES, MXFP4, NVFP4
from mxtensor._layouts import Packed
from mxtensor._model.naming import ModelMap
from mxtensor._model.weights import Role
from mxtensor._ops import casts
from mxtensor._quantization.packing import Packer, Source
from mxtensor._quantization.plan import Job, Plan, Request, plan
from mxtensor._tensor import BlockScaledTensor

SAMPLE_VALUES = 1 << 16  # The error of a weight is measured on about this many of its values.


class Quantization:
    """Applies the plan for a checkpoint's model to its entries. `errors` fills as the new ones are read."""

    def __init__(
        self,
        entries: Mapping[str, Entry],
        names: ModelMap,
        request: Request,
        layout: Layout,
        unservable: Mapping[str, str] = {},
    ) -> None:
        """`unservable` gives the reason for each weight that stays dense unless the request includes it."""
        self._unservable = unservable
        self.names, self.request, self._layout = names, request, layout
        self.plan = Plan([], {}) if request.format is None else plan(names.model, request)
        self._planned = {use.name: job for job in self.plan.jobs for use in job.weight.uses}
        self._was_packed = any(entry.form.format for entry in entries.values())
        self.sources = entries if self._was_packed else self._with_whole_tiles(entries)
        self.entries = dict(self.sources)
        self.jobs: dict[str, Job] = {}  # Of the entries that are rounded.
        self.skipped: dict[str, str] = {}
        self.errors: dict[str, float] = {}
        self.changes_values = False  # Whether any layer will compute otherwise than the source's.
        self.kv_cache = False  # Whether calibration is to fill `cache_scales`: the keys' and the values', by layer.
        self.cache_scales: Mapping[str, tuple[float, float]] = {}
        matrices = [name for name, entry in self.sources.items() if len(entry.form.shape) >= 2]
        for name in matrices:
            self._decide(name, self._job(name))
        self._packer = Packer({name: self._source(name) for name in matrices}, self.jobs)
        for name in self._packer.neighbours:
            self.entries[name] = replace(self.entries[name], read=partial(self._packer.rescaled, name))

    def notes(self) -> list[str]:
        """On the entries that have been read."""
        counts = self._packer.rounded_again
        if not counts:
            return []
        return [
            f"{sum(counts.values()):,} blocks, such as in {min(counts)}, were rounded again, since their mxfp4 scales "
            "are too far from the others under the same global scale for nvfp4 to hold"
        ]

    def is_exact(self, name: str) -> bool:
        """Whether an entry goes from MXFP4 to NVFP4, as do all that share its global scale, and so keeps its values."""
        group = self._packer.groups.get(name, [name])
        pairs = [(self.sources[member].form, self.entries[member].form) for member in group]
        return all((old.format, new.format, old.axis) == (MXFP4, NVFP4, new.axis) for old, new in pairs)

    def forget_input_scales(self) -> None:
        """Those of the activations that the request names, since calibration is to measure them again."""
        for name, entry in self.entries.items():
            job = self._job(name) if entry.form.static_input else None
            if job is not None and (job.format, job.activations) == (entry.form.format, entry.form.activations):
                self.changes_values = True
                self.entries[name] = entry.with_activations(job.activations)

    def _job(self, name: str) -> Job | None:
        place = self.names.place(name)
        return place and self._planned.get(place.name)

    def _with_whole_tiles(self, entries: Mapping[str, Entry]) -> dict[str, Entry]:
        """Joins experts into the model's stack, where one of its tiles would lie across two stored layers."""

        def splits_a_tile(name: str, form: Form) -> bool:
            job, place = self._job(name), self.names.place(name)
            if job is None or place is None or place.slab is None or place.slab.parts == 1:
                return False
            return (1 if place.slab.interleaved else form.shape[0]) % job.format.block_rows > 0

        split = {name: entry for name, entry in entries.items() if splits_a_tile(name, entry.form)}
        whole = {name: entry for name, entry in entries.items() if name not in split}
        return whole | join_experts(split, self.names, [])

    def _decide(self, name: str, job: Job | None) -> None:
        entry = self.sources[name]
        form, axis = entry.form, self.names.input_axis(name, entry.form.shape)
        if reason := self._skip_reason(name, form, job, axis):
            if form.format is None:
                self.skipped[name] = reason
            return
        assert job is not None and axis is not None
        if form.format != job.format:
            self.changes_values = True
            self.jobs[name] = job
            form = Form(form.shape, form.dtype, job.format, axis, job.activations, False, job.rule)
            self.entries[name] = Entry(form, partial(self._quantize, name, form), entry.stored)
        elif self.request.activations is not None and job.activations != form.activations:
            self.changes_values = True
            self.entries[name] = entry.with_activations(job.activations)

    def _skip_reason(self, name: str, form: Form, job: Job | None, axis: int | None) -> str | None:
        """The plan's, or one that only the files can tell."""
        weight = self.names.weight(name)
        if weight is None:
            return "not one of the model's weights"
        if job is None:
            return self.plan.skipped.get(weight.name, "dense in the source")
        if reason := self._layout.leaves_dense(name, self.names.holds_experts(weight.name)):
            return reason
        is_head = any(use.role is Role.HEAD for use in weight.uses)
        is_named = self.request.include is not None or (is_head and self.request.head is not None)
        if self._was_packed and form.format is None and not is_named:
            return "left dense by the source; name it in include to convert it"
        if name in self._unservable and form.format is None and not is_named:
            return self._unservable[name]
        if self.sources[name].decoded is not None and not is_named:
            return "left in FP8 by the source"
        if form.dtype not in FLOAT_DTYPES:
            return f"its dtype is {form.dtype}, not float32, bfloat16 or float16"
        if axis is None:
            return "transformers rearranges it on loading, so its input axis is not known"
        return "it is empty" if form.values == 0 else None

    def _source(self, name: str) -> Source:
        form, read = self.entries[name].form, self.entries[name].read
        return Source(self._layer_name(name), form.shape, form.axis, form.format, read, partial(self._pieces, name))

    def _layer_name(self, name: str) -> str:
        """The model's own, as `convert` goes by it. Each expert of a stack counts as a module."""
        place, weight = self.names.place(name), self.names.weight(name)
        if place is not None and place.slab is not None:
            block, _, leaf = place.name.rpartition(".")
            return f"{block}.{place.slab.expert}.{leaf}"
        return weight.name if weight and weight.tensor.dim() == len(self.sources[name].form.shape) else name

    def _pieces(self, name: str) -> Iterator[tuple[slice, Tensor]]:
        form = self.entries[name].form
        runs = form.pieces() if form.axis else [slice(None)]
        return zip(runs, self.sources[name].pieces(runs), strict=True)

    def _quantize(self, name: str, form: Form) -> Tensor:
        q: Any = form.blank()
        meter = ErrorMeter(q.numel())
        for rows, dense, packed in self._packer.pieces(name):
            for part, piece in zip(q._parts.present(), packed._parts.present(), strict=True):
                part[rows] = piece
            meter.add(dense, packed)
        check_finite(name, q)
        self.errors[name] = meter.error
        return q


class ErrorMeter:
    """The norm of a weight's rounding error over the weight's own, from evenly spaced rows."""

    def __init__(self, values: int) -> None:
        self.stride = max(values // SAMPLE_VALUES, 1) | 1  # An odd one meets every place in a head.
        self.seen, self.noise, self.signal = 0, 0.0, 0.0

    def add(self, dense: Tensor, q: BlockScaledTensor) -> None:
        rows = slice(-self.seen % self.stride, None, self.stride)
        dense, packed = dense.movedim(q.axis, -1).flatten(0, -2), q._packed.canonical()
        self.seen += len(dense)
        parts = [None if part is None else part.flatten(0, -2)[rows].contiguous() for part in packed[:3]]
        sample = dense[rows].double()
        decoded = casts.unpack(Packed(*parts, packed.format, packed.length), torch.float32)  # type: ignore[arg-type,call-arg]
        self.noise += math.fsum((sample - decoded).square().sum(-1).tolist())
        self.signal += math.fsum(sample.square().sum(-1).tolist())

    @property
    def error(self) -> float:
        return float(f"{math.sqrt(self.noise / self.signal):.4g}") if self.signal else 0.0
