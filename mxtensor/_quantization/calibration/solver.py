"""Rounds matrices so that their products change least: GPTQ, with each block's scale chosen along the way.

With H = U D U', U unit upper triangular, an error e costs e' H e = sum of D (U' e)^2. Each term depends only on
the inputs before it, so they are rounded in turn, each aiming to cancel what the earlier ones left. Inside this
module weights are (matrices, inputs, outputs), which keeps every step on contiguous rows.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mxtensor._backends import reference
from mxtensor._formats import Element, Format, search_offsets
from mxtensor._layouts import block_count, pack_codes, row_bytes

FEWEST_INPUTS = 16  # Rounded as one block, where the format's own are smaller.


class Grid(NamedTuple):
    """The values that weights may take."""

    format: Format
    global_scale: Tensor | None  # (matrices, 1, outputs)
    dtype: torch.dtype
    fixed: Tensor | None = None  # Float scales, which stay as they are: (matrices, blocks or 1, outputs).

    @property
    def block(self) -> int:
        return max(self.format.block, FEWEST_INPUTS)

    def candidates(self, block: Tensor, index: int) -> Tensor:
        """The scale codes worth trying, as (matrices, candidates, outputs). A fixed scale is its own code."""
        if self.fixed is not None:
            return self.fixed[:, index, None]
        start = reference.scale_codes(block.abs().amax(1, True), self.format, "even", self.global_scale, self.dtype)
        offsets = torch.tensor(sorted(search_offsets(self.format), key=abs), dtype=torch.int32, device=block.device)
        return reference.shifted_codes(start, offsets[:, None], self.format, self.global_scale, self.dtype)

    def steps(self, codes: Tensor) -> Tensor:
        return reference.steps_of(codes, self.format, self.global_scale) if self.fixed is None else codes


def solve(weights: Tensor, hessians: Tensor, drift: Tensor | None, grid: Grid) -> tuple[Tensor, Tensor]:
    """Canonical elements and scales for `weights` of shape (matrices, outputs, inputs).

    With `drift`, the result also makes up for the error that its inputs arrive with.
    """
    format, length = grid.format, weights.shape[-1]
    padding = -length % grid.block
    targets = weights.mT.float()
    correction = None if drift is None else drift.mT @ targets
    if padding:
        targets, hessians = F.pad(targets, (0, 0, 0, padding)), F.pad(hessians, (0, padding, 0, padding))
        correction = None if correction is None else F.pad(correction, (0, 0, 0, padding))
        diagonal = hessians.diagonal(dim1=1, dim2=2)
        diagonal[:, -padding:] = diagonal[:, :-padding].amin(1, True)

    order = _activation_order(hessians, grid.block)
    block_order = order[:, :: grid.block] // grid.block
    if grid.fixed is not None:
        grid = grid._replace(fixed=_take_rows(grid.fixed.expand(-1, block_order.shape[1], -1), block_order))
    hessians = _take_rows(_take_rows(hessians, order).mT, order)
    targets, factor = _take_rows(targets, order), _upper_factor(hessians)
    if correction is not None:
        halfway = torch.linalg.solve_triangular(factor, _take_rows(correction, order), upper=True)
        targets += torch.linalg.solve_triangular(factor.mT, halfway, upper=False)

    elements, codes, errors = _round_in_order(targets, factor, grid)
    _descend(elements, grid.steps(codes), errors, hessians, grid)

    elements = _take_rows(reference.encode(elements, format.element), order.argsort(1))
    data = pack_codes(elements.mT.contiguous(), format.element.bits)[..., : row_bytes(format, length)]
    scales = _take_rows(codes, block_order.argsort(1)).mT[..., : block_count(format, length)]
    return data, scales.to(format.scale.storage).contiguous()


def _take_rows(stack: Tensor, order: Tensor) -> Tensor:
    return torch.stack([matrix.contiguous().index_select(0, rows) for matrix, rows in zip(stack, order, strict=True)])


def _activation_order(hessians: Tensor, block: int) -> Tensor:
    """The strongest inputs first. Blocks stay whole, so that a scale is chosen knowing all that came before it."""
    strength = hessians.diagonal(dim1=1, dim2=2).unflatten(1, (-1, block))
    blocks = strength.sum(2).argsort(dim=1, descending=True, stable=True)
    within = _take_rows(strength.argsort(dim=2, descending=True, stable=True), blocks)
    return (blocks[..., None] * block + within).flatten(1)


def _upper_factor(hessians: Tensor) -> Tensor:
    """Upper triangular R with R R' = H. A Hessian that is not positive definite is damped in place until it is."""
    diagonal = hessians.diagonal(dim1=1, dim2=2)
    for damping in (0.01, 0.1, 1.0, 10.0):
        lower, failures = torch.linalg.cholesky_ex(hessians.flip(1, 2))
        if not failures.any():
            return lower.flip(1, 2)
        diagonal += (failures != 0)[:, None] * damping * diagonal.mean(1, True)
    hessians[failures != 0] = torch.eye(hessians.shape[1], dtype=hessians.dtype, device=hessians.device)
    return torch.linalg.cholesky(hessians.flip(1, 2)).flip(1, 2)


def _round_in_order(targets: Tensor, factor: Tensor, grid: Grid) -> tuple[Tensor, Tensor, Tensor]:
    """Element values, scale codes, and the targets' errors."""
    size, pivots = grid.block, factor.diagonal(dim1=1, dim2=2)
    unit, costs = factor.mT / pivots[..., None], pivots.square()
    identity = torch.eye(size, dtype=targets.dtype, device=targets.device)
    elements, errors, codes = torch.empty_like(targets), torch.empty_like(targets), []
    for first in range(0, targets.shape[1], size):
        block = slice(first, first + size)
        feedback = torch.linalg.solve_triangular(unit[:, block, block], identity, upper=False, unitriangular=True)
        aims = torch.baddbmm(targets[:, block], feedback, unit[:, block, :first] @ errors[:, :first])
        candidates = grid.candidates(aims, first // size)
        elements[:, block], chosen = _round_block(aims, candidates, feedback, costs[:, None, block], grid)
        errors[:, block] = targets[:, block] - elements[:, block] * grid.steps(chosen)
        codes.append(chosen)
    return elements, torch.cat(codes, 1), errors


def _round_block(aims: Tensor, codes: Tensor, feedback: Tensor, costs: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """Rounds one block under every candidate scale, compensating as it goes, and keeps each output's cheapest."""
    element = grid.format.element
    steps = grid.steps(codes)
    trials = aims[:, :, None] / steps[:, None]
    residuals = trials.flatten(2)  # In steps. Each row holds its aim until its turn comes.
    for index, row in enumerate(residuals.split(1, 1)):
        row -= _nearest(row, element)
        residuals[:, index + 1 :].addcmul_(feedback[:, index + 1 :, index, None], row, value=-1)
    losses = (costs @ residuals.square()).view_as(steps) * (steps / steps[:, :1]).square()
    best = losses.min(1, keepdim=True).indices
    kept = trials.gather(2, best[:, None].expand(-1, aims.shape[1], -1, -1))[:, :, 0]
    return _nearest(aims / steps.gather(1, best) - feedback @ kept, element), codes.gather(1, best)


def _descend(elements: Tensor, steps: Tensor, errors: Tensor, hessians: Tensor, grid: Grid) -> None:
    """Rounds each input once more, now that those after it are known too. No step raises the cost."""
    for step, first in zip(steps.split(1, 1), range(0, elements.shape[1], grid.block), strict=True):
        block = slice(first, first + grid.block)
        pull = hessians[:, block] / hessians.diagonal(dim1=1, dim2=2)[:, block, None]
        before = elements[:, block].clone()
        aims = before + pull @ errors / step
        rows = zip(elements[:, block].split(1, 1), aims.split(1, 1), pull[:, :, block].split(1, 2), strict=True)
        for row, aim, column in rows:
            moved = _nearest(aim, grid.format.element)
            aims.addcmul_(column, row - moved)
            row.copy_(moved)
        errors[:, block] += (before - elements[:, block]) * step


def _nearest(values: Tensor, element: Element) -> Tensor:
    """`reference.nearest_magnitude` for either sign, in as few passes. The pivot is 1.5 times a power of two."""
    values = values.clamp(-element.max, element.max)
    binade = (values.view(torch.int32) & 0x7F800000).clamp_(min=(127 + element.min_exponent) << 23)
    pivot = binade.add_((23 - element.mantissa_bits) << 23 | 1 << 22).view(torch.float32)
    return values.add_(pivot).sub_(pivot)
