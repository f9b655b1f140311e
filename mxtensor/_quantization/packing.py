"""Rounds planned weights, wherever they are stored. Only here do scale groups form and plans become bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from mxtensor._formats import Format
from mxtensor._model.fused import sharing_sets
from mxtensor._model.hosts.transformers import stored_together
from mxtensor._model.weights import Weight, find_weights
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
    pieces: Callable[[], Iterable[tuple[slice, Tensor]]]  # Runs of the first dimension, with their dense values.

    @staticmethod
    def of(weight: Weight) -> Source:
        tensor = weight.tensor
        axis, format = (tensor.axis, tensor.format) if isinstance(tensor, BlockScaledTensor) else (weight.axis, None)
        return Source(
            weight.name, tensor.shape, axis, format, lambda: weight.tensor, lambda: [(slice(None), weight.tensor)]
        )


class Packer:
    """Packs a store's weights on demand, and in any order. `jobs` go by the store's names.

    Layers that servers fuse end with one global scale, so that exporting them never rounds again.
    """

    def __init__(self, store: Mapping[str, Source], jobs: Mapping[str, Job]) -> None:
        self.store = store
        self.jobs = jobs
        self.groups = {name: group for group in self._scale_groups() for name in group}
        self._scales: dict[str, Tensor | None] = {}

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
            maxima = [matrix_maxima(piece for _, piece in self.store[member].pieces()) for member in new]
            kept = [self.store[member].read() for member in group if member not in self.jobs]
            rule = self.jobs[new[0]].rule if new else None
            self._scales |= dict.fromkeys(group, covering_scale(maxima, kept, self._format(name), rule))
        return self._scales.get(name)

    def pieces(self, name: str) -> Iterator[tuple[slice, Tensor, BlockScaledTensor]]:
        """Each of a source's runs, with its values dense and packed."""
        job = self.jobs[name]
        source = self.store[name]
        scale = self._global_scale(name)
        for rows, dense in source.pieces():
            own = scale[rows] if scale is not None and scale.dim() > 2 else scale
            yield rows, dense, quantize(dense, job.format, source.axis, job.rule, own)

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
