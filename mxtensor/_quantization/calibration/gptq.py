"""GPTQ over a whole model: each layer is fed by the quantized ones before it, and aims at the original's outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mxtensor._formats import Format
from mxtensor._model.families import without_expert_number
from mxtensor._progress import progress
from mxtensor._quantization.calibration.block import Block
from mxtensor._quantization.calibration.segment import Segment, run_original
from mxtensor._quantization.calibration.solver import Grid, solve
from mxtensor._quantization.calibration.statistics import FEWEST_TOKENS, Statistics, matrices_within_budget
from mxtensor._quantization.packing import Packer
from mxtensor._quantization.plan import Job
from mxtensor._tensor.base import Parts

# Experts are solved together until they have about this many outputs: enough to hide Python's overhead, and on a
# CPU few enough to stay in its caches.
OUTPUTS_AT_ONCE = {"cpu": 4096}
OUTPUTS_AT_ONCE_ELSEWHERE = 65536


class Gptq:
    """Works out each job's packed weight and largest input. It leaves the model as it was."""

    label = "gptq"

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._jobs = jobs
        # A token that takes another route drifts by a jump. Fitting those can cost a model its attention sink.
        self.corrects_drift = not any(map(_holds_experts, jobs))

    def check(self) -> None:
        if all(job.method != "gptq" for job in self._jobs):
            raise ValueError(
                f"the calibration data is too short: no weight met {FEWEST_TOKENS} tokens, or rows of input, "
                "that are finite and not all zero; give more"
            )

    def process(self, block: Block) -> None:
        work = block.work
        stages = work.structure.stages(block.jobs)
        original_calls = block.original_calls if self.corrects_drift else ()
        block.original_outputs, original_inputs = run_original(
            block.module, original_calls, stages, work.shelf, to_the_end=block.in_chain
        )
        segment = Segment(block.module, block.calls, block.jobs, work.shelf)
        for stage in stages if block.in_chain else progress(stages, "gptq", "layer"):
            with work.as_rounded():
                gathered = segment.gather(stage, work.emphasis, original_inputs.get(stage.feeds[0][0].name, {}))
            for feed in stage.feeds:
                self._round_feed(feed, gathered.pop(feed[0].name), block.packer)
        if block.watchers:
            segment.forget()  # They must see every layer run.
        if block.in_chain or block.watchers:
            with work.as_rounded():
                block.finish(segment.output)

    def _round_feed(self, feed: list[Job], statistics: Statistics, packer: Packer) -> None:
        starved = statistics.starved()
        fed = [matrix for matrix in range(len(statistics.tokens)) if matrix not in starved]
        for job in feed:
            job.largest_input = statistics.largest
        feed = [job for job in feed if not job.keeps_values]
        for job in feed:
            # This is the result wherever data is lacking, and the solver overwrites the rest.
            job.packed = packer.whole(job.name)
            fallback = "search" if job.rule == "search" else "rtn"
            job.asked_method = "gptq" if fed else fallback
            if starved:
                experts = f"expert{'s' * (len(starved) > 1)} {', '.join(map(str, starved))} " * (job.packed.dim() == 3)
                job.notes.append(
                    f"{experts}met fewer than {FEWEST_TOKENS} calibration tokens, and fell back to {fallback}"
                )
        for format in dict.fromkeys(job.format for job in feed):
            self._solve([job for job in feed if job.format == format], format, statistics, fed)

    def _solve(self, jobs: list[Job], format: Format, statistics: Statistics, matrices: list[int]) -> None:
        """Solves weights with one input as one tall matrix, so that they share its factorization."""
        weights = [_as_stack(job.weight.tensor.detach().movedim(job.weight.axis, -1)) for job in jobs]
        parts = [job.packed._parts.map(_as_stack) for job in jobs if job.packed is not None]
        heights = [weight.shape[1] for weight in weights]
        at_once = matrices_at_once(sum(heights), weights[0].shape[2], weights[0].device.type)
        for first in range(0, len(matrices), at_once):
            chosen = matrices[first : first + at_once]
            outer, inner = (_side_by_side(parts, role, chosen) for role in ("global_scale", "scale"))
            fixed = None if format.scale.is_coded else inner if format.scale.bits else outer
            data, scales = solve(
                torch.cat([weight[chosen] for weight in weights], 1),
                statistics.hessians(chosen),
                None if statistics.drift is None else statistics.drift[chosen],
                Grid(format, outer, weights[0].dtype, fixed),
            )
            for part, own_data, own_scales in zip(parts, data.split(heights, 1), scales.split(heights, 1), strict=True):
                part.data[chosen], part.scale[chosen] = own_data, own_scales


def matrices_at_once(outputs: int, width: int, device: str) -> int:
    return min(max(OUTPUTS_AT_ONCE.get(device, OUTPUTS_AT_ONCE_ELSEWHERE) // outputs, 1), matrices_within_budget(width))


def _side_by_side(parts: Sequence[Parts], role: str, matrices: list[int]) -> Tensor | None:
    """One part of several weights, as the solver has it: with their outputs last."""
    found = [getattr(part, role) for part in parts]
    return None if found[0] is None else torch.cat([one[matrices] for one in found], 1).mT


def _holds_experts(job: Job) -> bool:
    return job.weight.tensor.dim() == 3 or without_expert_number(job.name) != job.name


def _as_stack(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 3 else tensor[None].flatten(1, -2)
