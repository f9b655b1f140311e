"""Checks and times every kernel and setting that can run a product, and finds one that beats the default."""

import statistics
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxtensor._backends import reference, selection, tuning
from mxtensor._backends.first_use import describe_error
from mxtensor._backends.interface import Epilogue, Kernel, Problem, Product
from mxtensor._layouts import Packed, divide_up

CACHE_BYTES = 200 << 20  # Rotating through this much keeps weights out of any last-level cache.
FEWEST_CALLS = 8
MOST_CALLS = 1024
ROUNDS = 5
FINAL_ROUNDS = 11
LEAST_GAIN = 0.02
# The documented bound by relative norm, and one for single results, against their size plus their row's.
TOLERANCES = {torch.float32: 2e-4, torch.bfloat16: 4e-3, torch.float16: 4e-3}
SINGLE_TOLERANCE = 2**-5

Timer = Callable[[], float]  # Takes one sample, in microseconds a call.


@dataclass
class Trial:
    kernel: Kernel
    settings: Hashable
    fault: str | None = None
    microseconds: float | None = None

    def run(self, p: Product) -> Tensor:
        return self.kernel.run(p._replace(settings=self.settings))


class Outcome(NamedTuple):
    trials: list[Trial]  # The default's comes first.
    winner: Trial | None  # None where the default stays.


def _varied(rows: int, length: int, generator: torch.Generator) -> Tensor:
    """Values whose size changes from block to block, so that a misplaced scale shows."""
    options: dict[str, Any] = {"generator": generator, "device": generator.device, "dtype": torch.float32}
    sizes = torch.rand(rows, divide_up(length, 16), 1, **options).mul(3).sub(1.5).exp2()
    return (torch.randn(*sizes.shape[:2], 16, **options) * sizes).flatten(1)[:, :length].contiguous()


def _weight(problem: Problem, generator: torch.Generator) -> Packed:
    format = problem.format
    assert format is not None
    values = _varied(problem.columns, problem.depth, generator) / problem.depth**0.5
    scale = reference.global_scale_for(values.abs().amax(), format=format) if format.has_outer_scale else None
    rows = (problem.columns, 1)
    parts = reference.quantize(values, format, format.default_rule, None if scale is None else scale.expand(rows))
    if problem.groups is not None:  # Each expert holds the same rows, in an order of its own.
        data, scales = (torch.stack([part.roll(group, 0) for group in range(problem.groups)]) for part in parts)
        parts = data, scales
    scale = None if scale is None else scale.expand(*parts[0].shape[:-1], 1)
    return Packed(*parts, scale, format, problem.depth).arranged(problem.layout)


def _offsets(problem: Problem, generator: torch.Generator) -> Tensor | None:
    """Each row goes to an expert at random."""
    if problem.groups is None:
        return None
    experts = torch.randint(problem.groups, (problem.rows,), generator=generator, device=generator.device)
    return experts.bincount(minlength=problem.groups).cumsum(0, dtype=torch.int32)


def rotation(problem: Problem, place: torch.device) -> list[Product]:
    """Calls that between them read more weights than the cache holds. Few rows reach few of a stack's experts."""
    assert problem.dtype is not None and problem.out_dtype is not None
    generator = torch.Generator(place).manual_seed(0)
    a = _varied(problem.rows, problem.depth, generator).to(problem.dtype)
    b = _weight(problem, generator)
    size = b.data.nbytes + b.scale.nbytes
    read = size if problem.groups is None else divide_up(size * min(problem.rows, problem.groups), problem.groups)
    calls = min(max(divide_up(CACHE_BYTES, read), FEWEST_CALLS), MOST_CALLS)
    copies = min(divide_up(CACHE_BYTES, size), calls)
    weights = [b, *(b._replace(data=b.data.clone(), scale=b.scale.clone()) for _ in range(copies - 1))]
    first = Product(a, b, Epilogue(problem.out_dtype), a_format=problem.a_format)
    return [first._replace(b=weights[call % copies], offsets=_offsets(problem, generator)) for call in range(calls)]


def _difference(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> str | None:
    if (actual.shape, actual.dtype) != (expected.shape, dtype):
        return f"its result is not {dtype} of shape {tuple(expected.shape)}"
    errors = (actual.float() - expected).abs()
    error = float(errors.norm() / expected.norm())
    if not error <= TOLERANCES[dtype]:
        return f"its result differs from the reference's by {error:.2g}, by relative norm"
    sizes = expected.abs() + expected.square().mean(1, keepdim=True).sqrt()
    wrong = int((errors > SINGLE_TOLERANCE * sizes).sum())
    return f"{wrong} of its results are far from the reference's" if wrong else None


def _check(trial: Trial, p: Product, expected: Tensor) -> str | None:
    try:
        actual = trial.run(p)
    except Exception as error:
        return describe_error(error)
    fault = _difference(actual, expected, p.epilogue.out_dtype)
    actual.fill_(torch.nan)  # The next trial gets this memory, and must not find the answer in it.
    return fault


def graph_timer(trial: Trial, calls: Sequence[Product], pool: Any) -> Timer:
    """A graph leaves the host's time out."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool):
        for p in calls:
            trial.run(p)

    def sample() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # Keeps the card busy while the timed launches are queued.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / len(calls)

    return sample


def _samples(timers: Sequence[Timer], rounds: int) -> list[tuple[float, ...]]:
    """Taken in turns, so that a card that warms up or is shared slows all alike."""
    return list(zip(*([timer() for timer in timers] for _ in range(rounds)), strict=True))


def _spread(samples: Sequence[float]) -> float:
    low, _, high = statistics.quantiles(samples)
    return high - low


def beats(challenger: Sequence[float], default: Sequence[float]) -> bool:
    """By more than the noise of both, and by enough to matter."""
    gain = statistics.median(default) - statistics.median(challenger)
    return gain > max(_spread(default) + _spread(challenger), LEAST_GAIN * statistics.median(default))


def compete(problem: Problem, place: torch.device) -> Outcome:
    """`place` must be the current device. The table plays no part."""
    kernels = [kernel for kernel in selection.accepting(problem) if kernel.backend in tuning.GPU_BACKENDS]
    trials = [Trial(kernel, settings) for kernel in kernels for settings in tuning.all_settings(kernel, problem)]
    if not trials:
        return Outcome([], None)
    calls = rotation(problem, place)
    expected = reference.product(calls[0]._replace(epilogue=Epilogue(torch.float32)))
    for trial in trials:
        trial.fault = _check(trial, calls[0], expected)
    sound = [trial for trial in trials if trial.fault is None]
    if not sound:
        return Outcome(trials, None)
    pool = torch.cuda.graph_pool_handle() if place.type == "cuda" else None  # The graphs never run at once.
    timers = [graph_timer(trial, calls, pool) for trial in sound]
    times = [statistics.median(samples) for samples in _samples(timers, ROUNDS)]
    for trial, time in zip(sound, times, strict=True):
        trial.microseconds = time
    best = times.index(min(times))
    if trials[0].fault is not None:
        return Outcome(trials, sound[best])
    # The fastest of many is partly the luckiest, so it must win again on new samples.
    has_won = best > 0 and beats(*_samples([timers[best], timers[0]], FINAL_ROUNDS))
    return Outcome(trials, sound[best] if has_won else None)


def tune(problem: Problem, place: torch.device) -> Outcome:
    """Holds a competition, and has selection follow its result from now on."""
    outcome = compete(problem, place)
    winner = () if outcome.winner is None else (outcome.winner.kernel, outcome.winner.settings)
    tuning.store(problem, selection.requested_backends(), *winner)
    selection.forget_choices()
    return outcome
