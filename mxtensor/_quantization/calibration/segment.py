"""Runs one part of a model again and again, as its weights are rounded stage by stage."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from mxtensor import _compat
from mxtensor._quantization.calibration.observer import Observer, Sighting, quick_products
from mxtensor._quantization.calibration.running import Call, Enough, overriding
from mxtensor._quantization.calibration.shelf import Shelf, Shelved, fetched
from mxtensor._quantization.calibration.statistics import Statistics, matrices_within_budget
from mxtensor._quantization.calibration.structure import Stage, hidden_state, jobs_inside
from mxtensor._quantization.plan import Job

# Layers inside a child, such as an MLP's first, are far wider than the block, so only this much of theirs is kept.
INNER_BYTES = 512 << 20

Place = tuple[tuple[nn.Module, int], ...]  # The calls that lead to one: each a module, and which visit to it.


def run_original(
    module: nn.Module, calls: Iterable[Call], stages: Sequence[Stage], shelf: Shelf, to_the_end: bool
) -> tuple[list[Shelved], dict[str, dict[int, Shelved]]]:
    """The unquantized module's outputs, and by weight and batch the inputs that the stages will aim for."""
    leaders = [stage.feeds[0][0].weight for stage in stages if stage.sees_every_token]
    inputs: dict[str, dict[int, Shelved]] = {weight.name: {} for weight in leaders}

    def keep(batch: int, sighting: Sighting) -> None:
        inputs[sighting.name][batch] = shelf.put(sighting.inputs[0], copy=True)
        if not to_the_end and sighting.name == leaders[-1].name:
            raise Enough

    outputs = []
    for batch, call in enumerate(calls if leaders or to_the_end else ()):
        with Observer(leaders, partial(keep, batch)):
            output = call.run(module)
        if to_the_end:
            outputs.append(shelf.put(hidden_state(output)))
    return outputs, inputs


class Segment:
    """A block, or a whole model, with the quantized model's inputs to it.

    A child or layer that ran before any weight still to be rounded will always give the same output, which is so kept.
    """

    def __init__(self, module: nn.Module, calls: Sequence[Call], jobs: Sequence[Job], shelf: Shelf) -> None:
        self.module = module
        self.calls = calls
        self._shelf = shelf
        self.pending = {job.name: job.weight for job in jobs}
        children = [child for child in module.children() if jobs_inside(child, jobs)]
        owners = {use.module for job in jobs for use in job.weight.uses}
        layers = (layer for child in children for layer in child.modules() if layer in owners)
        self._watched = list(dict.fromkeys([*children, *layers]))
        self._kept: list[dict[Place, Any]] = [{} for _ in range(len(calls))]
        self._inner_bytes = 0
        self._place: Place = ()
        self._visits: Counter[tuple[Place, nn.Module]] = Counter()
        self._settled = True

    def gather(
        self, stage: Stage, emphasis: Sequence[Tensor | None], originals: dict[int, Shelved]
    ) -> dict[str, Statistics]:
        """The statistics of each feed, by the name of its first weight. The stage then counts as rounded."""
        gathered = self._blank_statistics(stage)

        def count(batch: int, sighting: Sighting) -> None:
            self._settled = False
            if sighting.name not in gathered:
                return
            for expert, rows in sighting.inputs.items():
                aligned = (emphasis[batch], fetched(originals.pop(batch, None))) if stage.sees_every_token else ()
                gathered[sighting.name].add(expert, rows, *aligned)
            if stage.single_product:
                raise Enough

        for batch in range(len(self.calls)):
            with Observer(self.pending.values(), partial(count, batch)):
                self._run(batch, keep=True)
        for job in (job for feed in stage.feeds for job in feed):
            del self.pending[job.name]
        return gathered

    def _blank_statistics(self, stage: Stage) -> dict[str, Statistics]:
        weights = [feed[0].weight for feed in stage.feeds]
        counts = [len(weight.tensor) if weight.tensor.dim() == 3 else 1 for weight in weights]
        widths = [weight.tensor.shape[weight.axis] for weight in weights]
        shelf = self._shelf if sum(counts) > matrices_within_budget(max(widths)) else None
        return {
            weight.name: Statistics(count, width, weight.tensor.device, shelf)
            for weight, count, width in zip(weights, counts, widths, strict=True)
        }

    def forget(self) -> None:
        for kept in self._kept:
            kept.clear()
        self._inner_bytes = 0

    def output(self, batch: int) -> Any:
        with quick_products():
            return self._run(batch, keep=False)

    def _run(self, batch: int, keep: bool) -> Any:
        self._settled = keep
        self._visits.clear()
        with ExitStack() as stack:
            for child in self._watched:
                stack.enter_context(overriding(child, "forward", partial(self._recall, batch, child, child.forward)))
            return self.calls[batch].run(self.module)

    def _recall(self, batch: int, child: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer, kept = self._place, self._kept[batch]
        self._visits[outer, child] += 1
        place = (*outer, (child, self._visits[outer, child]))
        if place not in kept:
            versions = _versions(args, kwargs)
            with overriding(self, "_place", place):
                output = forward(*args, **kwargs)
            # A call that writes to its arguments cannot be skipped.
            if not (self._settled and versions == _versions(args, kwargs) and self._keep(kept, place, output)):
                return output
        return _compat.tree_map_only(Tensor, Tensor.clone, fetched(kept[place]))

    def _keep(self, kept: dict[Place, Any], place: Place, output: Any) -> bool:
        """Keeps an output, if there is room, in place of those that it was made from."""
        for inner in [other for other in kept if other[: len(place)] == place]:
            self._inner_bytes -= _bytes(kept.pop(inner))
        if len(place) > 1:
            if self._inner_bytes + _bytes(output) > INNER_BYTES:
                return False
            self._inner_bytes += _bytes(output)
        kept[place] = self._shelf.put_all(output)
        return True


def _versions(*arguments: Any) -> list[int]:
    return [
        _compat.version_of(leaf)
        for leaf in _compat.tree_leaves(arguments)
        if isinstance(leaf, Tensor) and not leaf.is_inference()
    ]


def _bytes(output: Any) -> int:
    return sum(leaf.nbytes for leaf in _compat.tree_leaves(output) if isinstance(leaf, (Tensor, Shelved)))
