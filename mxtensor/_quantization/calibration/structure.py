"""How a model can be calibrated piece by piece."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from mxtensor._model.families import without_expert_number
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


@dataclass
class Facts:
    """What a trace has shown, as JSON. Weights go by name."""

    products: dict[str, int] = field(default_factory=dict)  # In order of first use. A partial product counts as two.
    leaders: dict[str, str] = field(default_factory=dict)  # For a weight that has the input of an earlier one.
    early: list[str] = field(default_factory=list)  # Those that are used before the first block runs.
    extra_outputs: list[int | None] = field(default_factory=list)  # Of each block, unless it gives a bare tensor.
    is_chain: bool = False
    is_isolated: bool = False


class Structure:
    """The order in which a model uses its weights, and its chain of blocks if it has one.

    In a chain, each block's first argument is the previous one's output, and no other argument depends on a block.
    It is isolated if the weights outside it get their inputs with no block running, given the last one's output.
    """

    def __init__(self, model: nn.Module, blocks: list[nn.Module], facts: Facts) -> None:
        self.model = model
        self.blocks = blocks
        self.is_isolated = facts.is_isolated
        self._facts = facts

    @contextmanager
    def skipping_blocks(self, output: Tensor | None = None) -> Iterator[None]:
        """Has each block hand on its input, or the last one `output`."""

        def skip(block: nn.Module, extras: int | None, /, *args: Any, **kwargs: Any) -> Any:
            hidden = output.clone() if output is not None and block is self.blocks[-1] else Call(args, kwargs).first
            return hidden if extras is None else (hidden, *[None] * extras)

        with ExitStack() as stack:
            for block, extras in zip(self.blocks, self._facts.extra_outputs, strict=True):
                stack.enter_context(overriding(block, "forward", partial(skip, block, extras)))
            yield

    @contextmanager
    def stopping(self) -> Iterator[None]:
        """Ends a pass where the first block would run."""

        def stop(*unused: Any) -> None:
            raise Enough

        with self.blocks[0].register_forward_pre_hook(stop, prepend=True):
            yield

    def block_calls(self, batch: Call) -> list[Call]:
        """Each block's arguments, without running any. The hidden state is right for the first block only."""
        calls: list[Call] = []

        def record(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            calls.append(Call(args, kwargs))
            if len(calls) == len(self.blocks):
                raise Enough

        with self.skipping_blocks(), ExitStack() as stack:
            for block in self.blocks:
                stack.enter_context(block.register_forward_pre_hook(record, with_kwargs=True, prepend=True))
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
        order = list(self._facts.products)
        early = set(order[: next((index for index, name in enumerate(order) if name in taken), 0)])
        early.update(self._facts.early)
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
        for name in self._facts.products:
            if name not in waiting:
                continue
            if (pattern := without_expert_number(name)) != name:
                siblings = [other for other in waiting if without_expert_number(other) == pattern]
                stages.append(Stage([[waiting.pop(other)] for other in siblings], False))
            elif self._facts.products[name] > 1:
                stages.append(Stage([[waiting.pop(name)]], False))
            else:
                alike = [other for other in waiting if self._shares_input(other, name, waiting)]
                stages.append(Stage([[waiting.pop(other) for other in (name, *alike)]], True))
        return [*stages, Stage([[job] for job in waiting.values()], False)] if waiting else stages

    def _shares_input(self, name: str, leader: str, jobs: dict[str, Job]) -> bool:
        matrices = jobs[name].weight.tensor.dim() == jobs[leader].weight.tensor.dim() == 2
        return matrices and self._facts.products.get(name) == 1 and self._facts.leaders.get(name) == leader


def jobs_inside(module: nn.Module, jobs: Sequence[Job]) -> list[Job]:
    members = set(module.modules())
    return [job for job in jobs if all(use.module in members for use in job.weight.uses)]


def likely_blocks(model: nn.Module, jobs: Sequence[Job]) -> list[nn.Module]:
    """The entries of the outermost list that holds the most of the weights."""
    lists = [
        module
        for name, module in model.named_modules()
        if isinstance(module, (nn.ModuleList, nn.Sequential)) and not re.search(r"experts(\.|$)", name)
    ]
    if not lists:
        return []

    def size(one: nn.Module) -> tuple[int, int]:
        planned = sum(job.weight.tensor.numel() for job in jobs_inside(one, jobs))
        return planned, sum(tensor.numel() for tensor in one.parameters() if not nn.parameter.is_lazy(tensor))

    best = max(lists, key=size)
    blocks = [block for block in best if block is not None]
    return blocks if len(set(blocks)) == len(blocks) else []
