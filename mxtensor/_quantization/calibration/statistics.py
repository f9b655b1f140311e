"""What calibration remembers about a weight's inputs."""

import torch
from torch import Tensor

from mxtensor._quantization.calibration.shelf import Shelf, Shelved

# A matrix that saw fewer tokens than this is starved: it is rounded as if there were no data.
FEWEST_TOKENS = 32
# Attention sinks into each sequence's first token, so an error there reaches every later one.
FIRST_TOKEN_EMPHASIS = 32.0
# The most drift that is made up for, as a share of the token's length. Ordinary tokens drift by about 0.2, and one
# that drifts by many times its length would pull the weights far from their own values.
LARGEST_DRIFT = 0.5
PANEL = 256
# The most that the second moments of one layer's experts may take at a time. DeepSeek-V3's would take 53 GB.
EXPERT_BYTES = 512 << 20


def matrices_within_budget(width: int) -> int:
    return max(EXPERT_BYTES // (4 * width * width), 1)


def token_emphasis(mask: Tensor | None) -> Tensor | None:
    """How much each token of a batch counts: padding not at all."""
    if mask is None:
        return None
    first = FIRST_TOKEN_EMPHASIS if mask.shape[1] > 1 else 1.0
    return torch.where(mask.cumsum(1) == 1, first, 1.0).mul(mask).flatten()


def largest_input(rows: Tensor, emphasis: Tensor | None) -> float:
    """The largest finite magnitude outside padding."""
    if emphasis is not None and len(emphasis) == len(rows):
        rows = rows[emphasis.to(rows.device) > 0]
    return rows.abs().nan_to_num_(0.0, 0.0).max().item() if rows.numel() else 0.0


class Statistics:
    """Second moments of the inputs of a matrix, or of each expert in a stack.

    Every token is scaled to unit length first. Otherwise a few huge ones would decide all the rounding.
    With a `shelf`, the tokens wait there, and an expert's moments are summed only when they are asked for, to the
    same bits.
    """

    def __init__(self, matrices: int, width: int, device: torch.device, shelf: Shelf | None = None) -> None:
        self._upper = torch.zeros(0 if shelf else matrices, width, width, dtype=torch.float32, device=device)
        self._shelf = shelf
        self._waiting: list[list[Shelved]] = [[] for _ in range(matrices)]
        self.drift: Tensor | None = None  # The sum of (original input - input) x input.
        self.tokens = [0] * matrices
        self.largest = 0.0

    def add(self, matrix: int, rows: Tensor, emphasis: Tensor | None = None, original: Tensor | None = None) -> None:
        """Counts `rows`. `original` holds what the unquantized model has in their place."""
        self.largest = max(self.largest, largest_input(rows, emphasis))
        rows = rows.float()
        lengths = torch.linalg.vector_norm(rows, dim=1)
        usable = lengths.isfinite() & (lengths > 0)
        if not usable.any():
            return
        factors = torch.where(usable, 1 / lengths.clamp(min=lengths[usable].median() / 10), 0.0)
        if emphasis is not None and len(emphasis) == len(rows):
            factors *= emphasis.to(rows.device).sqrt()
        self.tokens[matrix] += int(factors.count_nonzero())
        scaled = (rows * factors[:, None]).nan_to_num_(0.0, 0.0, 0.0)
        if self._shelf:
            self._waiting[matrix].append(self._shelf.put(scaled))
            return
        _add_moments(self._upper[matrix], scaled)
        if original is not None and original.shape == rows.shape:
            if self.drift is None:
                self.drift = torch.zeros_like(self._upper)
            difference = original.to(rows) - rows
            shares = (LARGEST_DRIFT * lengths / torch.linalg.vector_norm(difference, dim=1)).clamp_(max=1)
            difference.mul_((factors * shares)[:, None]).nan_to_num_(0.0, 0.0, 0.0)
            self.drift[matrix].addmm_(difference.T, scaled)

    def starved(self) -> list[int]:
        return [matrix for matrix, tokens in enumerate(self.tokens) if tokens < FEWEST_TOKENS]

    def hessians(self, matrices: list[int]) -> Tensor:
        """Positive definite, however few or alike the tokens were.

        A larger diagonal trusts the measured correlations less. That keeps the rounding from fitting the
        calibration text alone, and it grows as the tokens for each input get fewer.
        """
        upper = self._moments(matrices).triu_()
        hessians = upper + upper.triu(1).mT
        diagonal = hessians.diagonal(dim1=1, dim2=2)
        tokens = diagonal.new_tensor([self.tokens[matrix] for matrix in matrices])[:, None]
        floor = (0.01 + 8 / tokens) * diagonal.mean(1, keepdim=True)
        diagonal.mul_(1.12 + diagonal.shape[1] / tokens).add_(floor)
        return hessians

    def _moments(self, matrices: list[int]) -> Tensor:
        if not self._shelf:
            return self._upper[matrices]
        upper = self._upper.new_zeros(len(matrices), *self._upper.shape[1:])
        for own, matrix in zip(upper, matrices, strict=True):
            for rows in self._waiting[matrix]:
                _add_moments(own, rows.get())
        return upper


def _add_moments(upper: Tensor, rows: Tensor) -> None:
    for first in range(0, rows.shape[1], PANEL):  # The lower triangle would only repeat the work.
        panel = slice(first, first + PANEL)
        upper[panel, first:].addmm_(rows[:, panel].T, rows[:, first:])
