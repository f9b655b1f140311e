"""Estimates from a model's shapes alone what calibrating it will take."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import nn

from mxtensor._checkpoint import journal
from mxtensor._quantization.calibration import segment, statistics
from mxtensor._quantization.calibration.budget import stored_bits
from mxtensor._quantization.calibration.gptq import Gptq, matrices_at_once
from mxtensor._quantization.calibration.openers import most_openers
from mxtensor._quantization.calibration.structure import jobs_inside
from mxtensor._quantization.plan import Job
from mxtensor._quantization.report import format_bytes, model_bytes

# The float32 copies that the solver holds at once: of a Hessian, and of the weights that it rounds.
HESSIAN_COPIES = 6
WEIGHT_COPIES = 10
OUTPUT_COPIES = 4  # Of a layer's widest output, while one batch runs.
SLACK_BYTES = 150_000_000  # The kernels' code, and what the allocator holds on to.
USUAL_ROUTES = 8  # The experts for each token, where the configuration has no usual name for that.


class Tokens(NamedTuple):
    total: int
    at_once: int  # In the largest batch.


class Needs(NamedTuple):
    """In bytes, besides the program itself."""

    memory: int  # On the device and off it.
    disk: int  # In the target, the result included.
    whole_model: int
    tokens: int

    def note(self) -> str:
        data = f" on {self.tokens:,} tokens" if self.tokens else ""
        return (
            f"calibration{data} needs about {format_bytes(self.memory)} of memory, besides Python's libraries, "
            f"and {format_bytes(self.disk)} of disk in the target"
        )


class Estimate:
    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module], jobs: Sequence[Job], tokens: Tokens) -> None:
        self._model = model
        config = getattr(model, "config", None)
        self._config = getattr(config, "text_config", config)
        self._blocks = blocks
        self._jobs = [job for job in jobs if job.weight.tensor.numel()]
        self._tokens = tokens
        self._solves = any(job.method == "gptq" for job in self._jobs)
        self._streams = 2 if self._solves and Gptq(self._jobs).corrects_drift else 1

    def needs(self, result_bytes: int, device: str, is_whole: bool) -> Needs:
        whole = model_bytes(self._model)
        sizes = [model_bytes(block) for block in self._blocks]
        groups = [jobs_inside(block, self._jobs) for block in self._blocks]
        inside = {job for group in groups for job in group}
        groups.append([job for job in self._jobs if job not in inside])
        weights = whole + _packed_bytes(self._jobs) if is_whole else whole - sum(sizes) + max(sizes, default=0)
        working = max(_packed_bytes(group) + self._working_bytes(group, device) for group in groups)
        activations = max(map(self._shelved_bytes, groups))
        in_memory = min(activations, journal.ACTIVATION_BYTES)
        kept_states = 2 * self._streams * self._state_bytes()
        disk = result_bytes + _packed_bytes(self._jobs) + kept_states + activations - in_memory
        memory = weights + working + self._pass_bytes() + in_memory + SLACK_BYTES
        return Needs(memory, disk, whole, self._tokens.total)

    def _pass_bytes(self) -> int:
        """One batch's logits, or a few of the widest outputs inside a block."""
        layers = [module.out_features for module in self._model.modules() if isinstance(module, nn.Linear)]
        widest = max((_outputs(job) for job in self._jobs), default=0)
        return 4 * self._tokens.at_once * max([OUTPUT_COPIES * widest, *layers])

    def _working_bytes(self, jobs: Sequence[Job], device: str) -> int:
        """The most that one weight takes to load, to multiply in float32, or to solve."""
        sizes = [job.weight.tensor.nbytes + 4 * _inputs(job) * _outputs(job) for job in jobs]
        for job in jobs if self._solves else ():
            width = _inputs(job)
            outputs = sum(_outputs(other) for other in jobs if _inputs(other) == width and _is_alike(other, job))
            at_once = min(matrices_at_once(outputs, width, device), _matrices(job))
            held = self._streams * _matrices(job) * (not _waits(job))
            sizes.append(4 * width * (width * (held + HESSIAN_COPIES * at_once) + WEIGHT_COPIES * at_once * outputs))
        return max(sizes, default=0)

    def _state_bytes(self) -> int:
        """The hidden state of every batch. Unless the configuration gives its width, the first weight's input does."""
        width = getattr(self._config, "hidden_size", None) or next(map(_inputs, self._jobs), 0)
        return self._column_bytes() * width

    def _column_bytes(self) -> int:
        """One value for each token."""
        tokens = self._tokens.total + most_openers(self._tokens.total)
        return tokens * next((tensor.element_size() for tensor in self._model.parameters()), 0)

    def _shelved_bytes(self, jobs: Sequence[Job]) -> int:
        states = 2 * self._streams * self._state_bytes()
        if not self._solves or not jobs:
            return states
        column = self._column_bytes()
        matrices = [job for job in jobs if _matrices(job) == 1]
        inner = min(column * sum(map(_outputs, matrices)), segment.INNER_BYTES)
        originals = column * sum(map(_inputs, matrices)) * (self._streams - 1)
        routes = getattr(self._config, "num_experts_per_tok", None) or USUAL_ROUTES
        waiting = max((4 * self._tokens.total * routes * _inputs(job) for job in jobs if _waits(job)), default=0)
        return states + inner + originals + waiting


def _inputs(job: Job) -> int:
    return job.weight.tensor.shape[job.weight.axis]


def _matrices(job: Job) -> int:
    return len(job.weight.tensor) if job.weight.tensor.dim() == 3 else 1


def _outputs(job: Job) -> int:
    return job.weight.tensor.numel() // _matrices(job) // _inputs(job)


def _is_alike(a: Job, b: Job) -> bool:
    """Whether they may be solved together: they are of one kind, in one module."""
    parents = [job.weight.uses[0].layer.rpartition(".")[0] for job in (a, b)]
    return a is b or (_matrices(a) == _matrices(b) == 1 and parents[0] == parents[1])


def _waits(job: Job) -> bool:
    """Whether its tokens are shelved, in place of its experts' statistics."""
    return _matrices(job) > statistics.matrices_within_budget(_inputs(job))


def _packed_bytes(jobs: Iterable[Job]) -> int:
    """With the global scale that each row holds."""
    rows = (
        4 * _matrices(job) * _outputs(job) * job.format.has_outer_scale + stored_bits(job, job.format) / 8
        for job in jobs
    )
    return int(sum(rows))
