"""Extra calibration sequences of one token each, which keep a language model's attention sink.

A sink forms at the first position, from that token alone, and without it the whole sequence goes wrong. A few dozen
windows show a few dozen first tokens, and weights that are fitted to those fail for others.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mxtensor._model.hosts.transformers import is_transformers_model
from mxtensor._quantization.calibration.running import Call

TOKENS_FOR_EACH = 8  # Of the calibration data, for each opener.
MOST_OPENERS = 4096


def openers(model: nn.Module, batches: Sequence[Call]) -> list[Call]:
    """The data's commonest tokens, in batches no larger than its own. None if all sequences start alike."""
    texts = [(ids, batch.token_mask()) for batch in batches if (ids := _token_ids(batch)) is not None]
    if not texts or not _reads_single_tokens(model):
        return []
    firsts = torch.cat([ids[mask & (mask.cumsum(1) == 1)] for ids, mask in texts if mask is not None])
    if len(firsts.unique()) < 2:
        return []
    tokens, counts = torch.cat([ids[mask] for ids, mask in texts]).unique(return_counts=True)
    chosen = tokens[counts.argsort(descending=True, stable=True)[: most_openers(int(counts.sum()))]]
    parts = chosen[:, None].split(max(ids.numel() for ids, _ in texts))
    return [Call((), {"input_ids": part}) for part in parts if len(part)]


def most_openers(tokens: int) -> int:
    return min(tokens // TOKENS_FOR_EACH, MOST_OPENERS)


def _token_ids(batch: Call) -> Tensor | None:
    """Those of a batch that is text alone."""
    ids = batch.kwargs.get("input_ids", batch.first)
    is_text = batch.kwargs.keys() <= {"input_ids", "attention_mask", "labels", "position_ids", "use_cache"}
    mask = batch.token_mask()
    return ids if is_text and mask is not None and mask.shape == ids.shape and not ids.is_floating_point() else None


def _reads_single_tokens(model: Any) -> bool:
    """Recurrent layers, known by their convolutions, would pad each token to a chunk of hundreds."""
    is_decoder = is_transformers_model(model) and model.can_generate() and not model.config.is_encoder_decoder
    return is_decoder and not any(isinstance(module, nn.Conv1d) for module in model.modules())
