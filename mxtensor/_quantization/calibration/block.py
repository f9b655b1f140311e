"""One piece of a model, as the steps of calibration see it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from mxtensor._model.weights import Role, Use, Weight
from mxtensor._quantization.calibration.running import Call, substituted
from mxtensor._quantization.calibration.shelf import Shelf, Shelved
from mxtensor._quantization.calibration.statistics import token_emphasis
from mxtensor._quantization.calibration.structure import Structure, hidden_state
from mxtensor._quantization.packing import Packer
from mxtensor._quantization.plan import Job
from mxtensor._tensor import BlockScaledTensor

Change = tuple[Weight, Tensor]  # A parameter that stays dense, with its new value.


class Watcher(Protocol):
    def watching(self, mask: Tensor | None) -> AbstractContextManager[None]:
        """Surrounds each finished block's pass over a batch, whose `Call.token_mask` is given."""

    def state(self) -> Any:
        """What it has seen, as JSON, for a run that resumes."""

    def restore(self, state: Any) -> None: ...


class Steps(NamedTuple):
    """What is done to each block besides the method: `transforms` in turn before it, and `watchers` after."""

    transforms: Sequence[Callable[[Block], None]] = ()
    watchers: Sequence[Watcher] = ()


@dataclass(eq=False)
class Work:
    """What all pieces of one calibration share."""

    model: nn.Module
    jobs: Sequence[Job]
    batches: Sequence[Call]
    shelf: Shelf
    structure: Structure
    openers: int = 0  # So many of the last batches were added to the user's. No watcher sees them.
    changes: list[Change] = field(default_factory=list)  # In finished blocks. The model has the old values.
    notes: dict[str, str] = field(default_factory=dict)  # For the report, by the name of any part of the model.

    @cached_property
    def masks(self) -> list[Tensor | None]:
        return [batch.token_mask() for batch in self.batches]

    @cached_property
    def emphasis(self) -> list[Tensor | None]:
        return list(map(token_emphasis, self.masks))

    @cached_property
    def parameters(self) -> list[Weight]:
        return all_parameters(self.model)

    def as_rounded(self) -> AbstractContextManager[None]:
        """Puts the results so far in the weights' places for a while."""
        return substituted([*self.changes, *((job.weight, job.packed) for job in self.jobs if job.packed is not None)])


@dataclass(eq=False)
class Block:
    """A block in the model's chain; or the whole model, for weights outside the chain or where there is none.

    A transform may run `calls[batch].run(module)`, write in place to the `parameters` or give them new values with
    `setattr`, and add to the jobs' and the work's notes. What the block computes must stay as it was.
    """

    work: Work
    module: nn.Module
    jobs: list[Job]
    calls: Sequence[Any]  # For each batch, with the inputs that the finished blocks before it give.
    original_calls: Sequence[Any]  # With those of the unrounded model, if the method follows that.
    watchers: Sequence[Watcher] = ()
    outputs: list[Shelved] = field(default_factory=list)
    original_outputs: list[Shelved] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)

    @property
    def in_chain(self) -> bool:
        return self.module is not self.work.model

    @cached_property
    def name(self) -> str:
        return next(name for name, module in self.work.model.named_modules() if module is self.module)

    @cached_property
    def parameters(self) -> list[Weight]:
        """The dense ones of any shape that nothing outside it uses, under the model's names."""
        own = weights_inside(self.module, self.work.parameters)
        return [weight for weight in own if not isinstance(weight.tensor, BlockScaledTensor)]

    @cached_property
    def packer(self) -> Packer:
        return Packer.in_module(self.work.model, self.work.jobs)

    def pack(self) -> None:
        """Rounds the jobs that the method left, from the values that their weights have now."""
        for job in self.jobs:
            if job.packed is None and not job.keeps_values:
                job.packed = self.packer.whole(job.name)

    def finish(self, run: Callable[[int], Any]) -> None:
        """The last pass over each batch, which the watchers see, and whose outputs go on to the next block."""
        given = len(self.work.batches) - self.work.openers
        for batch, mask in enumerate(self.work.masks):
            with ExitStack() as stack:
                for watcher in self.watchers if batch < given else ():
                    stack.enter_context(watcher.watching(mask))
                output = run(batch)
            if self.in_chain:
                self.outputs.append(self.work.shelf.put(hidden_state(output)))

    @contextmanager
    def editing(self, in_place: bool) -> Iterator[Callable[[], list[Change]]]:
        """Lets the parameters be changed: copies of them, unless `in_place`. What it gives finds the changes."""
        rounded = {id(job.weight.tensor) for job in self.jobs}
        dense = [weight for weight in self.parameters if id(weight.tensor) not in rounded]
        before = [weight.tensor.clone() if in_place else weight.tensor for weight in dense]

        def find_changes() -> list[Change]:
            pairs = zip(dense, before, strict=True)
            return [(weight, weight.tensor) for weight, old in pairs if not torch.equal(weight.tensor, old)]

        with substituted((weight, _copy(weight.tensor)) for weight in (() if in_place else self.parameters)):
            yield find_changes


def all_parameters(model: nn.Module) -> list[Weight]:
    """Those of any shape, each with all the places that hold it, and no regard to its role."""
    uses: dict[int, list[Use]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, tensor in module.named_parameters(path, recurse=False, remove_duplicate=False):
            use = Use(name, module, name.rpartition(".")[2], Role.UNKNOWN, -1)
            uses.setdefault(id(tensor), []).append(use)
    return [Weight(tuple(shared)) for shared in uses.values()]


def weights_inside(module: nn.Module, weights: Sequence[Weight]) -> list[Weight]:
    members = set(module.modules())
    return [weight for weight in weights if all(use.module in members for use in weight.uses)]


def _copy(parameter: Tensor) -> nn.Parameter:
    return nn.Parameter(parameter.detach().clone(), parameter.requires_grad)
