"""Spends a size budget on the layers whose rounding hurts most."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from mxtensor._compat import tree_leaves
from mxtensor._formats import MXFP8, Format
from mxtensor._layouts import round_up
from mxtensor._model.families import without_expert_number
from mxtensor._model.fused import fused_keys
from mxtensor._model.weights import Role
from mxtensor._progress import progress
from mxtensor._quantization.calibration.running import Call, substituted
from mxtensor._quantization.plan import Job
from mxtensor._tensor import quantize

MOST_BATCHES = 8  # Ranking layers needs far less data than rounding them.


def stored_bits(job: Job, format: Format) -> float:
    """Elements and block scales, with the padding of a short last block."""
    tensor = job.weight.tensor
    length = tensor.shape[job.weight.axis]
    return tensor.numel() // max(length, 1) * round_up(length, format.padding) * format.bits_per_value


def promote(model: nn.Module, jobs: list[Job], bits_per_weight: float, batches: Sequence[Call]) -> None:
    """Gives MXFP8 to as many of the most sensitive jobs as keep their mean size within the budget."""
    if isinstance(bits_per_weight, bool) or not isinstance(bits_per_weight, (int, float)):
        raise TypeError(f"bits_per_weight is a number such as 5.5, not {bits_per_weight!r}")
    count = sum(job.weight.tensor.numel() for job in jobs)
    needed = sum(stored_bits(job, job.format) for job in jobs)
    spare = bits_per_weight * count - needed
    if count and not spare >= 0:
        raise ValueError(
            f"these weights need {math.ceil(needed / count * 100) / 100} bits each with their scales, which a budget "
            f"of {bits_per_weight} does not cover; raise it or choose a smaller format"
        )
    narrow = [job for job in jobs if job.format.element.bits < 8 and job.weight.tensor.numel()]
    if any(job.weight.tensor.is_meta for job in narrow):
        raise ValueError("a size budget measures the weights, but some are on the meta device; load them first")
    harm = _harm_to_outputs(model, narrow, batches) if batches and narrow else _harm_to_weights(narrow)
    groups: dict[str, list[Job]] = {}
    fused = fused_keys(job.name for job in narrow)
    for job in narrow:
        groups.setdefault(_experts_of(job) or fused[job.name], []).append(job)

    def cost(group: list[Job]) -> float:
        return sum(stored_bits(job, MXFP8) - stored_bits(job, job.format) for job in group)

    for group in sorted(groups.values(), key=lambda group: -sum(harm[job.name] for job in group) / cost(group)):
        if cost(group) <= spare:
            spare -= cost(group)
            for job in group:
                job.format = MXFP8
                job.activations = job.activations and MXFP8  # No server multiplies 8-bit weights by 4-bit activations.


def _experts_of(job: Job) -> str | None:
    """A key for all of a layer's experts, which a server runs in one kernel."""
    name = without_expert_number(job.name)
    if name != job.name:
        return name.partition("*")[0]
    return name.rpartition(".")[0] + ".*" if job.weight.role is Role.EXPERTS else None


def _squared_errors(tensor: Tensor, job: Job) -> Tensor:
    rounded = quantize(tensor, job.format, job.weight.axis).dequantize(torch.float32)
    return rounded.sub_(tensor.detach()).square_().nan_to_num_(0.0, 0.0)


def _harm_to_weights(jobs: Sequence[Job]) -> dict[str, float]:
    """Without data: each weight's relative squared error."""
    relative = {
        job.name: _squared_errors(job.weight.tensor, job).sum() / job.weight.tensor.detach().float().square().sum()
        for job in jobs
    }
    return {name: error.nan_to_num(0.0, 0.0).item() for name, error in relative.items()}


def _harm_to_outputs(model: nn.Module, jobs: Sequence[Job], batches: Sequence[Call]) -> dict[str, float]:
    """Each weight's squared errors, weighted by the Fisher information's diagonal."""
    harm = dict.fromkeys((job.name for job in jobs), 0.0)

    def measure(job: Job, leaf: Tensor) -> None:
        gradient, leaf.grad = leaf.grad, None  # Only one gradient is held at a time.
        assert gradient is not None
        weighted = _squared_errors(leaf, job) * gradient.to_dense().float().square()
        harm[job.name] += weighted.nan_to_num_(0.0, 0.0).sum().item()

    leaves = [job.weight.tensor.detach().requires_grad_() for job in jobs]
    for job, leaf in zip(jobs, leaves, strict=True):
        leaf.register_post_accumulate_grad_hook(partial(measure, job))
    generator = torch.Generator().manual_seed(0)
    with substituted(zip((job.weight for job in jobs), leaves, strict=True)), torch.enable_grad():
        for batch in progress(batches[:: math.ceil(len(batches) / MOST_BATCHES)], "sensitivity", "batch"):
            _probe(batch.run(model), batch.token_mask(), generator).backward(inputs=leaves)
    return harm


def _probe(output: object, mask: Tensor | None, generator: torch.Generator) -> Tensor:
    """A random number whose squared gradient measures KL divergence for logits, and squared error otherwise."""
    logits = getattr(output, "logits", None)
    if isinstance(logits, Tensor):
        scores = (logits[mask] if mask is not None and mask.shape == logits.shape[:-1] else logits).float()
        scores = scores.reshape(-1, scores.shape[-1]).log_softmax(1)
        draws = torch.rand(len(scores), 1, generator=generator).to(scores.device)
        labels = torch.searchsorted(scores.detach().exp().cumsum(1), draws).clamp(max=scores.shape[1] - 1)
        return scores.gather(1, labels).sum()
    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor) and leaf.requires_grad:
            return (leaf.float() * torch.randn(leaf.shape, generator=generator).to(leaf.device)).sum()
    raise ValueError("the model's output has no gradient to rank its layers by; set the budget without calibration")
