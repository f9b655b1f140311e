"""The units of a conversion, and how they group."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from mxtensor._backends.reference import global_scale_for
from mxtensor._formats import Format
from mxtensor._inference.weights import Weight, fused_group
from mxtensor._ops import casts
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


def fused_jobs(jobs: Iterable[Job]) -> list[list[Job]]:
    """Groups the NVFP4 matrices that servers fuse, so that exporting them never rounds again."""
    groups: dict[str, list[Job]] = {}
    for job in jobs:
        fusable = job.format.has_global_scale and job.weight.tensor.dim() == 2
        groups.setdefault(fused_group(job.weight.name) if fusable else job.weight.name, []).append(job)
    return list(groups.values())


def shared_global_scale(tensors: Sequence[Tensor], rule: str | None = None) -> Tensor | None:
    maxima = [
        casts.row_maxima(tensor.detach()).max().cpu() for tensor in tensors if tensor.numel() and not tensor.is_meta
    ]
    return global_scale_for(torch.stack(maxima).max(), rule) if maxima else None
