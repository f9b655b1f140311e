"""How far a language model's predictions are from its original's."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mxtensor._progress import progress
from mxtensor._quantization.calibration.block import all_parameters
from mxtensor._quantization.calibration.observer import quick_products
from mxtensor._quantization.calibration.running import evaluating, substituted


@dataclass(frozen=True)
class Scores:
    """Means over every token, and how the divergence varies between windows."""

    perplexity: float
    kl_divergence: float | None = None  # From the original, in nats. None for the original itself.
    top1_agreement: float | None = None
    layer_errors: tuple[float, ...] = ()  # The hidden state's relative error after each block.
    kl_standard_error: float | None = None  # Over windows, since a window's tokens go wrong together. None for one.
    worst_window: int | None = None  # Counted from 0.
    worst_window_kl: float | None = None


class Baseline:
    """The original model's predictions. They take gigabytes, so they wait in temporary files until `close`."""

    def __init__(self, model: nn.Module, windows: Tensor) -> None:
        self.windows = windows
        self._folder = TemporaryDirectory(prefix="mxtensor-")
        losses = []
        for index, (predictions, hidden) in enumerate(_predict(model, windows)):
            torch.save((predictions, hidden), self._file(index))
            losses.append(_loss(predictions, windows[index]))
        self.scores = Scores(torch.stack(losses).mean().exp().item())

    def close(self) -> None:
        self._folder.cleanup()

    def _file(self, index: int) -> Path:
        return Path(self._folder.name) / f"{index}.pt"

    def compare(self, model: nn.Module) -> Scores:
        by_window = []
        for index, (predictions, hidden) in enumerate(_predict(model, self.windows)):
            expected, expected_hidden = torch.load(self._file(index), predictions.device, weights_only=True)
            if [t.shape for t in (predictions, *hidden)] != [t.shape for t in (expected, *expected_hidden)]:
                raise ValueError(
                    "the two models differ in vocabulary, width or depth; compare a model with its original"
                )
            divergence = F.kl_div(predictions, expected, reduction="batchmean", log_target=True)
            agreement = (predictions.argmax(1) == expected.argmax(1)).float().mean()
            errors = map(_relative_error, hidden, expected_hidden)
            by_window.append(torch.stack([_loss(predictions, self.windows[index]), divergence, agreement, *errors]))
        return _scores(*torch.stack(by_window).T)


def _scores(losses: Tensor, divergences: Tensor, agreements: Tensor, *layer_errors: Tensor) -> Scores:
    """From each window's means."""
    count = len(divergences)
    return Scores(
        perplexity=losses.mean().exp().item(),
        kl_divergence=divergences.mean().item(),
        top1_agreement=agreements.mean().item(),
        layer_errors=tuple(errors.mean().item() for errors in layer_errors),
        kl_standard_error=divergences.std().item() / count**0.5 if count > 1 else None,
        worst_window=int(divergences.argmax()),
        worst_window_kl=divergences.max().item(),
    )


def restoring_weights(model: nn.Module) -> AbstractContextManager[None]:
    """Undoes, on leaving, any conversion made inside."""
    return substituted([(weight, weight.tensor) for weight in all_parameters(model)])


def _predict(model: Any, windows: Tensor) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """For each window, its log-probabilities and each block's output."""
    for window in progress(list(windows), "evaluating", "window"):
        with evaluating(model), quick_products():
            output = model(input_ids=window[None].to(model.device), output_hidden_states=True)
        # A banned token's logit is minus infinity, and two of those have no difference.
        predictions = output.logits[0].float().log_softmax(1).clamp_(min=-1e4)
        yield predictions, list((output.hidden_states or ())[1:])


def _loss(predictions: Tensor, window: Tensor) -> Tensor:
    return F.nll_loss(predictions[:-1], window[1:].to(predictions.device))


def _relative_error(actual: Tensor, expected: Tensor) -> Tensor:
    """Token by token, since a few tokens are far larger than all the others together."""
    actual, expected = actual.float(), expected.float()
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).mean()
