"""Learns from one forward pass how a model can be calibrated piece by piece."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mxtensor._compat import tree_leaves
from mxtensor._model.families import without_expert_number
from mxtensor._quantization.calibration.observer import Observer, Sighting
from mxtensor._quantization.calibration.running import Call, Enough, overriding
from mxtensor._quantization.plan import Job


class Stage(NamedTuple):
    """Weights whose statistics are gathered in one pass. Those in one feed have the same input."""

    feeds: list[list[Job]]
    single_product: bool  # Its one feed is multiplied once a pass, so the pass can end there.

    @property
    def sees_every_token(self) -> bool:
        """Whether its inputs line up with the batch. An expert's do not, and differ once routing does."""
        return self.single_product and self.feeds[0][0].weight.tensor.dim() == 2


def hidden_state(output: Any) -> Any:
    return output[0] if isinstance(output, (tuple, list)) and output else output


class Structure:
    """The order in which a model uses its weights, and its chain of blocks if it has one.

    In a chain, each block's first argument is the previous one's output, and no other argument depends on a block.
    """

    def __init__(self, model: nn.Module, jobs: Sequence[Job], batch: Call) -> None:
        self.model = model
        self.blocks = _likely_blocks(model, jobs)
        self._products: Counter[str] = Counter()  # In order of first use. A partial product counts as two.
        self._leaders: dict[str, str] = {}
        self._latest: tuple[str, Tensor, Tensor] | None = None  # A weight, its input, and a copy of that.
        self._extra_outputs: list[tuple[Any, ...] | None] = []
        if not self._trace(jobs, batch):
            self.blocks = []

    def _notice(self, sighting: Sighting) -> None:
        self._products[sighting.name] += 1 if sighting.whole else 2
        if list(sighting.inputs) != [0]:
            return
        rows = sighting.inputs[0]
        if self._latest is not None and _same_memory(self._latest[1], rows) and _equal(self._latest[2], rows):
            self._leaders[sighting.name] = self._latest[0]
        else:
            self._latest = sighting.name, rows, rows.clone()

    def _trace(self, jobs: Sequence[Job], batch: Call) -> bool:
        """Runs the batch, and tells whether the blocks form a chain."""
        calls: list[Call] = []
        links: list[bool] = []
        latest: list[Tensor] = []

        def before(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            call, in_turn = Call(args, kwargs), self.blocks[len(calls) : len(calls) + 1] == [block]
            links.append(in_turn and isinstance(call.first, Tensor) and (not latest or _equal(latest[0], call.first)))
            calls.append(call.with_first(None) if links[-1] else call)

        def after(block: nn.Module, args: tuple[Any, ...], output: Any) -> None:
            hidden = hidden_state(output)
            links.append(isinstance(hidden, Tensor))
            latest[:] = [hidden.clone()] if links[-1] else []
            self._extra_outputs.append(tuple(output[1:]) if isinstance(output, (tuple, list)) else None)

        with ExitStack() as stack:
            for block in self.blocks:
                stack.enter_context(block.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
                stack.enter_context(block.register_forward_hook(after))
            with Observer((job.weight for job in jobs), self._notice):
                batch.run(self.model)
        self._latest = None
        return bool(calls) and len(calls) == len(self.blocks) and all(links) and self._can_skip_blocks(batch, calls)

    def _can_skip_blocks(self, batch: Call, true_calls: list[Call]) -> bool:
        """Whether the blocks get the same other arguments when none of them does any work."""
        try:
            calls = [call.with_first(None) for call in self.block_calls(batch)]
        except (TypeError, ValueError, RuntimeError, IndexError, AttributeError):  # The model needs their results.
            return False
        found, expected = tree_leaves(calls), tree_leaves(true_calls)
        tensors = [pair for pair in zip(found, expected, strict=False) if isinstance(pair[1], Tensor)]
        return len(found) == len(expected) and all(_equal(*pair) for pair in tensors)

    def block_calls(self, batch: Call) -> list[Call]:
        """Each block's arguments, without running any. The hidden state is right for the first block only."""
        calls: list[Call] = []

        def record(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            calls.append(Call(args, kwargs))
            if len(calls) == len(self.blocks):
                raise Enough

        def skip(extra: tuple[Any, ...] | None, /, *args: Any, **kwargs: Any) -> Any:
            hidden = Call(args, kwargs).first
            return hidden if extra is None else (hidden, *[None] * len(extra))

        with ExitStack() as stack:
            for block, extra in zip(self.blocks, self._extra_outputs, strict=True):
                stack.enter_context(block.register_forward_pre_hook(record, with_kwargs=True, prepend=True))
                stack.enter_context(overriding(block, "forward", partial(skip, extra)))
            batch.run(self.model)
        if len(calls) != len(self.blocks):
            raise ValueError(
                "the model skips some of its blocks for some calibration batches; give batches of one kind"
            )
        return calls

    def divide(self, jobs: Sequence[Job]) -> tuple[list[Job], list[list[Job]], list[Job]]:
        """The jobs before the chain, in each of its blocks, and after it."""
        inside = [jobs_inside(block, jobs) for block in self.blocks]
        taken = {job.name for block in inside for job in block}
        order = list(self._products)
        early = set(order[: next((index for index, name in enumerate(order) if name in taken), 0)])
        outside = [job for job in jobs if job.name not in taken]
        return (
            [job for job in outside if job.name in early],
            inside,
            [job for job in outside if job.name not in early],
        )

    def stages(self, jobs: Sequence[Job]) -> list[Stage]:
        """In order of use. Experts kept in a list go together, and so do weights that the trace never met."""
        waiting = {job.name: job for job in jobs}
        stages: list[Stage] = []
        for name in self._products:
            if name not in waiting:
                continue
            if (pattern := without_expert_number(name)) != name:
                siblings = [other for other in waiting if without_expert_number(other) == pattern]
                stages.append(Stage([[waiting.pop(other)] for other in siblings], False))
            elif self._products[name] > 1:
                stages.append(Stage([[waiting.pop(name)]], False))
            else:
                alike = [other for other in waiting if self._shares_input(other, name, waiting)]
                stages.append(Stage([[waiting.pop(other) for other in (name, *alike)]], True))
        return [*stages, Stage([[job] for job in waiting.values()], False)] if waiting else stages

    def _shares_input(self, name: str, leader: str, jobs: dict[str, Job]) -> bool:
        matrices = jobs[name].weight.tensor.dim() == jobs[leader].weight.tensor.dim() == 2
        return matrices and self._products[name] == 1 and self._leaders.get(name) == leader


def jobs_inside(module: nn.Module, jobs: Sequence[Job]) -> list[Job]:
    members = set(module.modules())
    return [job for job in jobs if all(use.module in members for use in job.weight.uses)]


def _likely_blocks(model: nn.Module, jobs: Sequence[Job]) -> list[nn.Module]:
    """The entries of the outermost list that holds the most of the weights."""
    lists = [
        module
        for name, module in model.named_modules()
        if isinstance(module, (nn.ModuleList, nn.Sequential)) and not re.search(r"experts(\.|$)", name)
    ]
    if not lists:
        return []
    best = max(lists, key=lambda one: sum(job.weight.tensor.numel() for job in jobs_inside(one, jobs)))
    blocks = [block for block in best if block is not None]
    return blocks if len(set(blocks)) == len(blocks) else []


def _same_memory(a: Tensor, b: Tensor) -> bool:
    return (a.data_ptr(), a.shape, a.stride()) == (b.data_ptr(), b.shape, b.stride())


def _equal(a: Any, b: Tensor) -> bool:
    return isinstance(a, Tensor) and a.shape == b.shape and bool(torch.isclose(a.to(b), b, 0, 0, equal_nan=True).all())
