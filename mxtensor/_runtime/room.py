"""Memory that a layer's keys and values grow into, in place of the copy that a dynamic cache makes for each token."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

FEWEST_SPARE_POSITIONS = 64
# Views are made several steps ahead. Between two layers torch's code has left the processor's cache, and is slow.
STEPS_AHEAD = 16


class Views(NamedTuple):
    """One step's."""

    filled: list[Tensor]  # The keys and values that it attends to. It writes the last position.
    keys: Tensor  # What the cache holds afterwards.
    values: Tensor


class Room:
    """Stands behind one layer of transformers' `DynamicCache`, whose tensors become views of it.

    It only ever appends, so a view that someone holds keeps its values.
    """

    def __init__(self, layer: Any) -> None:
        self.window: int | None = layer.sliding_window if layer.is_sliding else None
        self.end = self.length = layer.keys.shape[2]
        self.buffers = [self._moved(layer.keys), self._moved(layer.values)]
        self.shown = Views([], layer.keys, layer.values)
        self.ahead: list[Views] = []

    def _moved(self, held: Tensor) -> Tensor:
        """As (positions, batch, heads, values), so that any run of positions is contiguous."""
        batch, heads, length, size = held.shape
        buffer = held.new_empty((length + max(FEWEST_SPARE_POSITIONS, length // 4), batch, heads, size))
        buffer[:length] = held.permute(2, 0, 1, 3)
        return buffer

    def continues(self, layer: Any) -> bool:
        """False once it is full, or after a prompt, `crop` or beam search has given the layer other tensors."""
        is_ours = layer.keys is self.shown.keys and layer.values is self.shown.values
        return is_ours and (bool(self.ahead) or self.end < len(self.buffers[0]))

    def open(self) -> list[Tensor]:
        if not self.ahead:
            steps = STEPS_AHEAD if self.shown.filled else 1  # Beam search leaves a room after one step.
            last = min(self.end + steps, len(self.buffers[0]))
            self.ahead = [self._views(end) for end in range(last, self.end, -1)]
        return self.ahead[-1].filled

    def _views(self, end: int) -> Views:
        start = 0 if self.window is None else max(end - self.window, 0)
        filled = [buffer[start:end] for buffer in self.buffers]
        kept = [each[1:] for each in filled] if end - start == self.window else filled
        return Views(filled, *(each.permute(1, 2, 0, 3) for each in kept))

    def close(self, layer: Any) -> None:
        """Shows the layer what the step added."""
        self.shown = self.ahead.pop()
        self.end += 1
        layer.keys = self.shown.keys
        layer.values = self.shown.values
        if self.window is None:
            self.length += 1
        else:
            self.length = min(self.length + 1, self.window - 1)
            layer.cumulative_length += 1
