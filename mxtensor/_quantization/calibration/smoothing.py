"""Moves each channel's range from a block's activations into its weights.

Rounding adds like noise to neighbouring channels, and a channel's noise reaches the output in proportion to the other
operand. The sum is least when each channel is as large in the inputs as in the weights.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from mxtensor._model.weights import Role, Weight, find_weights
from mxtensor._quantization.calibration.block import Block
from mxtensor._quantization.calibration.fold_finder import FoldFinder
from mxtensor._quantization.calibration.folds import Changes, Fold, changed, output_axis
from mxtensor._quantization.calibration.observer import Observer, Sighting

EXPONENT = 0.5
LARGEST_FACTOR = 16.0
FAINTEST = 1e-3  # Of the mean square. A silent channel would otherwise take any factor.
ENOUGH_TOKENS = 4096  # A channel's mean square settles long before a Hessian does.
DOUBT = 8  # So many tokens with equal channels are added, for experts that met few.
ROUNDING_STEPS = 8  # By how many steps of its dtype a smoothed block's output may differ.
NO_FOLD = "not smoothed, since no norm or projection before it can take a factor for each channel"


def smooth(block: Block) -> None:
    own = {id(parameter.tensor) for parameter in block.parameters}
    weights = [weight for weight in find_weights(block.module) if id(weight.tensor) in own and _can_change(weight)]
    rounded = {id(job.weight.tensor) for job in block.jobs}
    wanted = [weight for weight in weights if id(weight.tensor) in rounded]
    folds = _smooth(block, weights, _likely_norms(block.module, own), wanted) if wanted else []
    reached = {id(weight.tensor) for fold in folds for weight in fold.readers}
    for job in block.jobs:
        if id(job.weight.tensor) not in reached:
            block.work.notes[re.sub(r"(?<![^.])\d+(?=\.)", "*", job.name)] = NO_FOLD


def _smooth(block: Block, weights: list[Weight], norms: list[nn.Module], wanted: list[Weight]) -> list[Fold]:
    """The folds that were made: all, or none if the block then computes something else."""
    finder = FoldFinder(block.module, block.calls[0], weights, norms)
    folds = finder.folds({weight.name for weight in wanted})
    inputs = _input_powers(block, [weight for weight in wanted if any(weight in fold.readers for fold in folds)])
    # One fold's source is another's reader, so all are measured before any is made.
    factors = [_factors(fold, inputs) for fold in folds]
    changes: Changes = {}
    with ExitStack() as stack:
        for fold, own in zip(folds, factors, strict=True):
            changes |= stack.enter_context(changed(fold.changes(own)))
        if not finder.is_unchanged(ROUNDING_STEPS):
            return []
    for (module, attribute), tensor in changes.items():
        getattr(module, attribute).copy_(tensor)
    return folds


def _can_change(weight: Weight) -> bool:
    tensor = weight.tensor
    has_precision = tensor.is_floating_point() and tensor.element_size() > 1
    is_matrix = tensor.dim() <= 3 and weight.role not in (Role.UNSUPPORTED, Role.EMBEDDING)
    return has_precision and is_matrix and len(weight.uses) == 1


def _likely_norms(block: nn.Module, own: set[int]) -> list[nn.Module]:
    return [
        module
        for module in block.modules()
        if "weight" in (parameters := dict(module.named_parameters()))
        and all(tensor.dim() == 1 and id(tensor) in own for tensor in parameters.values())
    ]


def _input_powers(block: Block, weights: Sequence[Weight]) -> dict[Weight, Tensor]:
    """By expert and input, the summed squares of tokens of unit length. A few huge ones would decide everything."""
    powers = {weight.name: torch.zeros_like(_column_powers(weight)) for weight in weights}

    def add(sighting: Sighting) -> None:
        for matrix, rows in sighting.inputs.items():
            squares = rows.float().square()
            shares = (squares / squares.sum(1, keepdim=True)).nan_to_num_(0.0, 0.0)
            powers[sighting.name].view(-1, rows.shape[1])[matrix] += shares.sum(0)

    for batch in _sample(block.work.masks) if weights else ():
        with Observer(weights, add):
            block.calls[batch].run(block.module)
    return {weight: powers[weight.name] for weight in weights}


def _sample(masks: Sequence[Tensor | None]) -> list[int]:
    """Enough of the batches, evenly spaced, with some of the openers among them."""
    tokens = sum(1 if mask is None else int(mask.sum()) for mask in masks)
    stride = max(tokens // ENOUGH_TOKENS, 1)
    single = [batch for batch, mask in enumerate(masks) if mask is not None and mask.shape[1] == 1]
    longer = sorted(set(range(len(masks))) - set(single))
    return longer[::stride] + single[::stride]


def _column_powers(weight: Weight) -> Tensor:
    return torch.linalg.vector_norm(weight.tensor, dim=output_axis(weight), dtype=torch.float32).square().contiguous()


def _factors(fold: Fold, inputs: Mapping[Weight, Tensor]) -> Tensor:
    """What to divide each channel by. Dense readers have no say, since nothing of theirs is rounded."""
    readers = [weight for weight in fold.readers if weight in inputs]
    device = next(iter(fold.readers.values())).device
    seen = torch.zeros(fold.shape, device=device)
    held = torch.zeros(fold.shape, device=device)
    for weight in readers:
        for total, powers in ((seen, inputs[weight]), (held, _column_powers(weight))):
            total.index_add_(-1, fold.readers[weight], powers.sum_to_size(*fold.shape[:-1], powers.shape[-1]))
    ratios = _floored(seen + DOUBT / fold.shape[-1]) / _floored(held)
    logarithms = ratios.log().nan_to_num_(0.0, 0.0, 0.0) * (EXPONENT / 2)
    factors = (logarithms - logarithms.mean(-1, keepdim=True)).exp()
    return factors.clamp(1 / LARGEST_FACTOR, LARGEST_FACTOR)


def _floored(powers: Tensor) -> Tensor:
    return powers + FAINTEST * powers.mean(-1, keepdim=True)
