"""The one loop over a model's blocks, whether they are in memory or read from a checkpoint in turn."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Protocol

from mxtensor._progress import progress
from mxtensor._quantization.calibration.block import Block, Steps, Work
from mxtensor._quantization.calibration.chain import AroundBlocks, Chain
from mxtensor._quantization.calibration.store import Store
from mxtensor._quantization.plan import Job


class Method(Protocol):
    """Learns from a block's inputs what its jobs need, and for one in the chain ends with `Block.finish`."""

    label: str

    def process(self, block: Block) -> None: ...

    def check(self) -> None:
        """Raises, after the last block, if the data did not suffice."""


class Loop:
    """Takes the weights before the chain, then each block, and then the weights after it. The model stays as it was."""

    def __init__(self, work: Work, method: Method, steps: Steps, store: Store) -> None:
        self._work = work
        self._method = method
        self._steps = steps
        self._store = store

    def run(self) -> None:
        work = self._work
        if work.structure.blocks:
            self._run_chain()
        else:
            self._process(Block(work, work.model, list(work.jobs), work.batches, work.batches, self._steps.watchers))
        self._method.check()

    def _run_chain(self) -> None:
        work, structure = self._work, self._work.structure
        before, inside, after = structure.divide(work.jobs)
        is_isolated = structure.is_isolated
        early = [AroundBlocks(structure, batch) for batch in work.batches] if is_isolated else work.batches
        self._process_outside(before, early, early)
        chain = Chain(structure, work.batches, work.shelf)
        if any(job.packed is not None for job in before):
            with work.as_rounded():
                chain.restart_quantized()
        self._store.resume(chain, work)
        needs_the_end = (after and is_isolated) or any(self._steps)
        end = len(inside) if needs_the_end else max((index + 1 for index, jobs in enumerate(inside) if jobs), default=0)
        for index in progress(range(chain.position, end), self._method.label, "block"):
            self._process_next(chain, inside[index])
        if is_isolated:
            self._process_outside(after, chain.calls_after(chain.quantized), chain.calls_after(chain.original))
        else:
            self._process_outside(after, work.batches, work.batches)

    def _process_outside(self, jobs: list[Job], calls: Sequence[Any], original_calls: Sequence[Any]) -> None:
        if jobs:
            self._method.process(Block(self._work, self._work.model, jobs, calls, original_calls))

    def _process_next(self, chain: Chain, jobs: list[Job]) -> None:
        module = self._work.structure.blocks[chain.position]
        calls = chain.calls(chain.quantized), chain.calls(chain.original)
        with self._store.holding(module):
            self._process(Block(self._work, module, jobs, *calls, self._steps.watchers), chain)

    def _process(self, block: Block, chain: Chain | None = None) -> None:
        transforms = self._steps.transforms
        with ExitStack() as stack:
            find_changes = stack.enter_context(block.editing(in_place=not self._store.is_whole)) if transforms else list
            for transform in transforms:
                transform(block)
            self._method.process(block)
            if transforms:
                block.pack()  # Their new values may be gone after this.
            block.changes = find_changes()
            if chain is not None:
                chain.advance(block.original_outputs, block.outputs)
            self._store.keep(block, chain)
        self._work.changes += block.changes
