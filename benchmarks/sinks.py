"""How often a quantized model loses its attention sink, for `benchmarks.accuracy`.

A sink shows as a first token whose hidden state grows many times over in one block.
"""

from typing import Any

import torch
from torch import Tensor

from mxtensor._quantization.calibration.running import Call, Enough, evaluating
from mxtensor._quantization.calibration.structure import hidden_state, likely_blocks

TOKENS_AT_ONCE = 1024
TOKENS_TO_FIND_THE_BLOCK = 32


class Sinks:
    """The original's, with each token of `windows` in turn as the first."""

    def __init__(self, model: Any, windows: Tensor) -> None:
        self._tokens, counts = windows.unique(return_counts=True)
        self._shares = counts / counts.sum()
        self.block = _forming_block(model, windows.flatten()[:TOKENS_TO_FIND_THE_BLOCK])
        self._expected = self._lengths(model)

    def describe(self, model: Any) -> str:
        kept = self._lengths(model) / self._expected
        return ", ".join(f"{self._shares[kept < limit].sum():.2%} under {limit}" for limit in (0.1, 0.5))

    def _lengths(self, model: Any) -> Tensor:
        lengths = []

        def keep(module: Any, args: Any, output: Any) -> None:
            lengths.append(hidden_state(output).norm(dim=-1).flatten())
            raise Enough

        with evaluating(model), likely_blocks(model, [])[self.block].register_forward_hook(keep):
            for tokens in self._tokens[:, None].split(TOKENS_AT_ONCE):
                Call((tokens,), {}).run(model)
        return torch.cat(lengths)


def _forming_block(model: Any, tokens: Tensor) -> int:
    with evaluating(model):
        states = model(input_ids=tokens[:, None], output_hidden_states=True).hidden_states
    lengths = torch.stack([state.norm(dim=-1).median() for state in states[:-1]])  # The last is normalized.
    return int((lengths[1:] >= lengths.max() / 2).nonzero()[0])
