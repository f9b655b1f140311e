"""Learns a model's structure from one forward pass, with the weights of only one block in place at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mxtensor._compat import tree_leaves
from mxtensor._model.weights import Weight
from mxtensor._progress import progress
from mxtensor._quantization.calibration.observer import Observer, Sighting
from mxtensor._quantization.calibration.running import Call, overriding
from mxtensor._quantization.calibration.store import Store
from mxtensor._quantization.calibration.structure import Facts, Structure, hidden_state, jobs_inside, likely_blocks
from mxtensor._quantization.plan import Job

# What a model raises that needs its blocks' results, when they do no work.
MISSED_RESULTS = (TypeError, ValueError, RuntimeError, IndexError, AttributeError)


def find_structure(model: nn.Module, jobs: Sequence[Job], batch: Call, store: Store) -> Structure:
    """Has the store load the whole model, unless its blocks form an isolated chain."""
    blocks = likely_blocks(model, jobs)
    if (known := store.recall("structure")) is not None:
        facts = Facts(**known)
    else:
        try:
            facts = Trace(model, jobs, blocks, store).run(batch)
        except _Absent:
            store.load_whole("it uses a block's weights outside that block")
            facts = replace(Trace(model, jobs, blocks, store).run(batch), is_isolated=False)
        store.remember("structure", asdict(facts))
    if not facts.is_chain:
        store.load_whole("its blocks do not form a chain, in which each needs only the output of the one before it")
    elif not facts.is_isolated:
        store.load_whole(
            "it uses weights both inside and outside a block, or needs more of its blocks than their output"
        )
    return Structure(model, blocks if facts.is_chain else [], facts)


class _Absent(BaseException):
    """The model used a weight that was not in place. No model's `except Exception` can swallow it."""


class _Guard(Observer):
    """An observer of a model that has some weights on the meta device, which many operators accept in silence."""

    is_paused = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_paused:
            return func(*args, **(kwargs or {}))
        if any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in tree_leaves((args, kwargs))):
            raise _Absent
        return super().__torch_dispatch__(func, types, args, kwargs)


class Trace:
    def __init__(self, model: nn.Module, jobs: Sequence[Job], blocks: list[nn.Module], store: Store) -> None:
        self._model = model
        self._blocks = blocks
        self._store = store
        self._inside = {block: [job.weight for job in jobs_inside(block, jobs)] for block in blocks}
        self._homes = {weight.name: block for block, weights in self._inside.items() for weight in weights}
        self._outside = [job.weight for job in jobs if job.name not in self._homes]
        self._observer = (
            Observer((job.weight for job in jobs), self._notice)
            if store.is_whole
            else _Guard(self._outside, self._notice)
        )
        self._facts = Facts()
        self._latest_input: tuple[str, Tensor, Tensor] | None = None  # A weight, its input, and a copy of that.
        self._calls: list[Call] = []
        self._links: list[bool] = []
        self._running: nn.Module | None = None
        self._hidden: Tensor | None = None  # The latest block's output.
        self._late: list[tuple[str, float]] = []  # The products after the last block.
        self._is_tangled = False

    def run(self, batch: Call) -> Facts:
        ticks = iter(() if self._store.is_whole else progress(self._blocks, "tracing", "block"))
        with ExitStack() as stack:
            for block in self._blocks:
                stack.enter_context(block.register_forward_pre_hook(self._enter, with_kwargs=True, prepend=True))
                stack.enter_context(block.register_forward_hook(self._leave))
                if not self._store.is_whole:
                    stack.enter_context(overriding(block, "forward", partial(self._held, block, block.forward, ticks)))
            with self._observer:
                batch.run(self._model)
        next(ticks, None)
        facts = self._facts
        structure = Structure(self._model, self._blocks, facts)
        is_linked = bool(self._calls) and len(self._calls) == len(self._blocks) and all(self._links)
        facts.is_chain = is_linked and self._can_skip_blocks(structure, batch)
        facts.is_isolated = facts.is_chain and not self._is_tangled and self._needs_only_last_output(structure, batch)
        return facts

    def _held(
        self, block: nn.Module, forward: Callable[..., Any], ticks: Iterator[Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        next(ticks, None)
        with self._holding(block):
            return forward(*args, **kwargs)

    @contextmanager
    def _holding(self, block: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            with overriding(self._observer, "is_paused", True):
                stack.enter_context(self._store.holding(block))
            self._observer.watch([*self._outside, *self._inside[block]])
            stack.callback(self._observer.watch, self._outside)
            yield

    def _enter(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = Call(args, kwargs)
        in_turn = self._blocks[len(self._calls) : len(self._calls) + 1] == [block]
        follows = isinstance(call.first, Tensor) and (self._hidden is None or _equal(self._hidden, call.first))
        self._links.append(in_turn and follows)
        self._calls.append(call.with_first(None) if isinstance(call.first, Tensor) else Call((), {}))
        self._running = block

    def _leave(self, block: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        hidden = hidden_state(output)
        self._links.append(isinstance(hidden, Tensor))
        self._hidden = hidden.clone() if isinstance(hidden, Tensor) else None
        self._facts.extra_outputs.append(len(output[1:]) if isinstance(output, (tuple, list)) else None)
        self._running = None

    def _notice(self, sighting: Sighting) -> None:
        self._notice_when(sighting)
        products = self._facts.products
        products[sighting.name] = products.get(sighting.name, 0) + (1 if sighting.whole else 2)
        if list(sighting.inputs) != [0]:
            return
        rows = sighting.inputs[0]
        latest = self._latest_input
        if latest is not None and _same_memory(latest[1], rows) and _equal(latest[2], rows):
            self._facts.leaders[sighting.name] = latest[0]
        else:
            self._latest_input = sighting.name, rows, rows.clone()

    def _notice_when(self, sighting: Sighting) -> None:
        if sighting.name in self._homes:
            self._is_tangled |= self._homes[sighting.name] is not self._running
        elif not self._calls:
            self._facts.early.append(sighting.name)
        elif len(self._facts.extra_outputs) < len(self._blocks) or sighting.name in self._facts.early:
            self._is_tangled = True
        else:
            self._late.append(_digest(sighting))

    def _can_skip_blocks(self, structure: Structure, batch: Call) -> bool:
        """Whether the blocks get the same other arguments when none of them does any work."""
        try:
            calls = [call.with_first(None) for call in structure.block_calls(batch)]
        except MISSED_RESULTS:
            return False
        found, expected = tree_leaves(calls), tree_leaves(self._calls)
        tensors = [pair for pair in zip(found, expected, strict=False) if isinstance(pair[1], Tensor)]
        return len(found) == len(expected) and all(_equal(*pair) for pair in tensors)

    def _needs_only_last_output(self, structure: Structure, batch: Call) -> bool:
        """Whether the weights after the chain get the same inputs when the blocks are skipped."""
        if all(weight.name in self._facts.early for weight in self._outside):
            return True
        late: Iterable[Weight] = (weight for weight in self._outside if weight.name not in self._facts.early)
        seen: list[tuple[str, float]] = []
        try:
            with structure.skipping_blocks(self._hidden), Observer(late, lambda each: seen.append(_digest(each))):
                batch.run(self._model)
        except MISSED_RESULTS:
            return False
        return seen == self._late


def _digest(sighting: Sighting) -> tuple[str, float]:
    return sighting.name, sum(rows.cpu().double().nan_to_num().abs().sum().item() for rows in sighting.inputs.values())


def _same_memory(a: Tensor, b: Tensor) -> bool:
    return (a.data_ptr(), a.shape, a.stride()) == (b.data_ptr(), b.shape, b.stride())


def _equal(a: Any, b: Tensor) -> bool:
    return isinstance(a, Tensor) and a.shape == b.shape and bool(torch.isclose(a.to(b), b, 0, 0, equal_nan=True).all())
