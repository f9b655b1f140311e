"""Runs one part of a model again and again, as its weights are rounded stage by stage."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from mxtensor._calibration.observer import Observer, Sighting, quick_products
from mxtensor._calibration.running import Call, Enough, overriding
from mxtensor._calibration.statistics import Statistics
from mxtensor._calibration.structure import Stage, hidden_state, jobs_inside
from mxtensor._inference.jobs import Job


def run_original(
    module: nn.Module, calls: Iterable[Call], stages: Sequence[Stage], to_the_end: bool
) -> tuple[list[Any], dict[str, dict[int, Tensor]]]:
    """The unquantized module's outputs, and by weight and batch the inputs that the stages will aim for."""
    leaders = [stage.feeds[0][0].weight for stage in stages if stage.sees_every_token]
    inputs: dict[str, dict[int, Tensor]] = {weight.name: {} for weight in leaders}

    def keep(batch: int, sighting: Sighting) -> None:
        inputs[sighting.name][batch] = sighting.inputs[0].to("cpu", copy=True)
        if not to_the_end and sighting.name == leaders[-1].name:
            raise Enough

    outputs = []
    for batch, call in enumerate(calls if leaders or to_the_end else ()):
        with Observer(leaders, partial(keep, batch)):
            output = call.run(module)
        outputs.append(hidden_state(output) if to_the_end else None)
    return outputs, inputs


class Segment:
    """A block, or a whole model, with the quantized model's inputs to it.

    A child that ran before any weight still to be rounded will always give the same output, which is so kept.
    """

    def __init__(self, module: nn.Module, calls: Sequence[Call], jobs: Sequence[Job]) -> None:
        self.module, self.calls = module, calls
        self.pending = {job.weight.name: job.weight for job in jobs}
        self._children = [child for child in module.children() if jobs_inside(child, jobs)]
        self._kept: dict[tuple[int, nn.Module, int], Any] = {}
        self._visits: Counter[nn.Module] = Counter()
        self._settled = True

    def gather(
        self, stage: Stage, emphasis: Sequence[Tensor | None], originals: dict[int, Tensor]
    ) -> dict[str, Statistics]:
        """The statistics of each feed, by the name of its first weight. The stage then counts as rounded."""
        gathered = {}
        for weight in (feed[0].weight for feed in stage.feeds):
            tensor = weight.tensor
            matrices = len(tensor) if tensor.dim() == 3 else 1
            gathered[weight.name] = Statistics(matrices, tensor.shape[weight.axis], tensor.device)

        def count(batch: int, sighting: Sighting) -> None:
            self._settled = False
            if sighting.name not in gathered:
                return
            for expert, rows in sighting.inputs.items():
                aligned = (emphasis[batch], originals.pop(batch, None)) if stage.sees_every_token else ()
                gathered[sighting.name].add(expert, rows, *aligned)
            if stage.single_product:
                raise Enough

        for batch in range(len(self.calls)):
            with Observer(self.pending.values(), partial(count, batch)):
                self._run(batch, keep=True)
        for job in (job for feed in stage.feeds for job in feed):
            del self.pending[job.weight.name]
        return gathered

    def outputs(self) -> list[Tensor]:
        with quick_products():
            return [hidden_state(self._run(batch, keep=False)) for batch in range(len(self.calls))]

    def _run(self, batch: int, keep: bool) -> Any:
        self._settled = keep
        self._visits.clear()
        with ExitStack() as stack:
            for child in self._children:
                stack.enter_context(overriding(child, "forward", partial(self._recall, batch, child, child.forward)))
            return self.calls[batch].run(self.module)

    def _recall(self, batch: int, child: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._visits[child] += 1
        key = batch, child, self._visits[child]
        if key not in self._kept:
            output = forward(*args, **kwargs)
            if not self._settled:
                return output
            self._kept[key] = output
        return tree_map_only(Tensor, Tensor.clone, self._kept[key])
