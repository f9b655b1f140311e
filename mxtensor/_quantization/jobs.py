"""The units of a conversion, and how they group."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn

from mxtensor._formats import Format
from mxtensor._model.fused import sharing_sets
from mxtensor._model.weights import Weight, find_weights
from mxtensor._quantization.fusion import is_two_level, shared_global_scale
from mxtensor._tensor import BlockScaledTensor


class Job(NamedTuple):
    """A weight, and what it is to become."""

    weight: Weight
    format: Format
    activations: Format | None


@dataclass
class Lessons:
    """The jobs in their final formats, and what calibration found for them, by weight name."""

    jobs: list[Job]
    packed: dict[str, BlockScaledTensor] = field(default_factory=dict)
    methods: dict[str, str] = field(default_factory=dict)  # Where the one asked for could not be used.
    input_scales: dict[str, Tensor] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)

    def note(self, name: str, text: str) -> None:
        self.notes[name] = f"{self.notes[name]}; {text}" if name in self.notes else text


def without_expert_number(name: str) -> str:
    """The name with a star for its expert, where each expert is a module of its own."""
    return re.sub(r"(?<=experts\.)[a-z_]*\d+(?=\.)", "*", name)


class ScaleGroup(NamedTuple):
    """Weights that end with one global scale, so that exporting them never rounds again."""

    jobs: list[Job]
    packed: list[Weight]  # Those that an earlier conversion took.

    def global_scale(self, rule: str | None) -> Tensor | None:
        """None for a weight that stands alone, and so chooses its own."""
        weights = [job.weight for job in self.jobs] + self.packed
        return shared_global_scale([weight.tensor for weight in weights], rule) if len(weights) > 1 else None


def scale_groups(model: nn.Module, jobs: Sequence[Job]) -> list[ScaleGroup]:
    """Every job, in order. NVFP4 ones that servers fuse are together."""
    by_name = {job.weight.name: job for job in jobs}
    packed = {weight.name: weight for weight in find_weights(model) if is_two_level(weight.tensor)}
    two_level = {name: job.weight for name, job in by_name.items() if job.format.has_global_scale} | packed
    sets = {names[0]: names for names in sharing_sets({name: w.tensor.shape for name, w in two_level.items()})}
    groups = []
    for name in by_name:
        if members := sets.get(name) if name in two_level else [name]:
            groups.append(
                ScaleGroup([by_name[n] for n in members if n in by_name], [packed[n] for n in members if n in packed])
            )
    return groups
