"""Rounds planned weights, wherever they are stored. Only here do scale groups form and plans become bytes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mxtensor._formats import Format
from mxtensor._model.fused import sharing_sets
from mxtensor._model.hosts.transformers import stored_together
from mxtensor._model.weights import Weight, find_weights
from mxtensor._quantization.exact import as_nvfp4, exact_global_scale, needed_scale, stays_exact
from mxtensor._quantization.plan import Job
from mxtensor._quantization.scales import covering_scale, has_matrix_scales, matrix_maxima, with_global_scale
from mxtensor._tensor import BlockScaledTensor, quantize


class Source(NamedTuple):
    """A weight, or one expert's layer of it, as a store holds it. A store maps its own names to these."""

    layer: str  # The model's name for its matrices. Sources with the same one are parts of them.
    shape: tuple[int, ...]
    axis: int  # Along which it is blocked, or would be.
    format: Format | None  # If it is packed already.
    read: Callable[[], Any]
    pieces: Callable[[], Iterable[tuple[slice, Tensor]]]  # Runs of the first dimension, with their values.

    @staticmethod
    def of(weight: Weight) -> Source:
        tensor = weight.tensor
        axis, format = (tensor.axis, tensor.format) if isinstance(tensor, BlockScaledTensor) else (weight.axis, None)
        return Source(
            weight.name, tensor.shape, axis, format, lambda: weight.tensor, lambda: [(slice(None), weight.tensor)]
        )


def _dense(piece: Tensor) -> Tensor:
    return piece.dequantize(torch.float32) if isinstance(piece, BlockScaledTensor) else piece


class Packer:
    """Packs a store's weights on demand, and in any order. `jobs` go by the store's names.

    Layers that servers fuse end with one global scale, so that exporting them never rounds again.
    """

    def __init__(self, store: Mapping[str, Source], jobs: Mapping[str, Job]) -> None:
        self.store = store
        self.jobs = jobs
        self.groups = {name: group for group in self._scale_groups() for name in group}
        self._scales: dict[str, Tensor | None] = {}
        self.rounded_again: Counter[str] = Counter()  # The MXFP4 blocks of each weight that NVFP4 could not hold.

    @staticmethod
    def in_module(model: nn.Module, jobs: Iterable[Job] = ()) -> Packer:
        store = {weight.name: Source.of(weight) for weight in find_weights(model)}
        firsts = stored_together(model, store)  # A file has one global scale for them.
        store = {name: source._replace(layer=firsts.get(name, name)) for name, source in store.items()}
        return Packer(store, {job.name: job for job in jobs})

    def _format(self, name: str) -> Any:
        return self.jobs[name].format if name in self.jobs else self.store[name].format

    def _scale_groups(self) -> Iterator[list[str]]:
        by_format: dict[Format | None, dict[str, list[str]]] = {}
        for name, source in self.store.items():
            if has_matrix_scales(format := self._format(name), source.shape, source.axis):
                by_format.setdefault(format, {}).setdefault(source.layer, []).append(name)
        for parts in by_format.values():
            for layers in sharing_sets({layer: self.store[names[0]].shape for layer, names in parts.items()}):
                yield [name for layer in layers for name in parts[layer]]

    @property
    def neighbours(self) -> list[str]:
        """The weights that were packed earlier, and must now share a scale with new ones."""
        return [name for name, group in self.groups.items() if name not in self.jobs and self.jobs.keys() & group]

    def _global_scale(self, name: str) -> Tensor | None:
        """Its group's, measured once: before the first member changes."""
        group = self.groups.get(name)
        if group and name not in self._scales:
            new = [member for member in group if member in self.jobs]
            kept = [self.store[member].read() for member in group if member not in self.jobs]
            self._scales |= dict.fromkeys(group, self._covering_scale(new, kept, self._format(name)))
        return self._scales.get(name)

    def _covering_scale(self, new: list[str], kept: list[BlockScaledTensor], format: Format) -> Tensor | None:
        """It is a power of two where that keeps MXFP4 members exact."""
        needs: dict[str, list[Tensor]] = {}

        def values(member: str) -> Iterator[Tensor]:
            for _, piece in self.store[member].pieces():
                if not kept and stays_exact(piece, format, self.store[member].axis):
                    needs.setdefault(member, []).append(needed_scale(piece))
                yield _dense(piece)

        maxima = {member: matrix_maxima(values(member)) for member in new}
        rule = self.jobs[new[0]].rule if new else None
        others = covering_scale([maxima[member] for member in new if member not in needs], kept, format, rule)
        if not needs:
            return others
        exact = [torch.cat(runs).amax((-2, -1), keepdim=True) for runs in needs.values()]
        return exact_global_scale(exact if others is None else [*exact, others])

    def pieces(self, name: str) -> Iterator[tuple[slice, Tensor, BlockScaledTensor]]:
        """Each of a source's runs, with its values dense and packed."""
        job = self.jobs[name]
        source = self.store[name]
        scale = self._global_scale(name)
        self.rounded_again.pop(name, None)
        for rows, piece in source.pieces():
            dense = _dense(piece)
            own = scale[rows] if scale is not None and scale.dim() > 2 else scale
            packed = quantize(dense, job.format, source.axis, job.rule, own)
            if stays_exact(piece, job.format, source.axis):
                packed, misfits = as_nvfp4(piece, packed)
                self.rounded_again += Counter({name: misfits})
            yield rows, dense, packed

    def whole(self, name: str) -> BlockScaledTensor:
        """The packed weight, from a store that gives it in one piece."""
        ((_, _, packed),) = self.pieces(name)
        return packed

    def rescaled(self, name: str) -> BlockScaledTensor:
        """A packed member of a group, under the group's scale if its values can stay as they are."""
        return with_global_scale(self.store[name].read(), self._global_scale(name))

    def rescale_in(self, model: nn.Module, names: Iterable[str]) -> None:
        weights = {weight.name: weight for weight in find_weights(model)}
        for name in names:
            if (moved := self.rescaled(name)) is not weights[name].tensor:
                weights[name].replace(moved)
