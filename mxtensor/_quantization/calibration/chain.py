"""The calibration batches on their way through a model's blocks."""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mxtensor import _compat
from mxtensor._quantization.calibration.running import Call
from mxtensor._quantization.calibration.shelf import Shelf, Shelved, fetched, is_plain
from mxtensor._quantization.calibration.structure import Structure


class Passes(Sequence[Any]):
    """A call for each batch. Each is made when it is asked for, so that only its activations are off the shelf."""

    def __init__(self, length: int, make: Callable[[int], Any]) -> None:
        self._batches = range(length)
        self._make = make

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, batch: Any) -> Any:
        chosen: Any = self._batches[batch]
        return list(map(self._make, chosen)) if isinstance(chosen, range) else self._make(chosen)

    def __iter__(self) -> Iterator[Any]:
        return map(self._make, self._batches)  # The inherited one would take any IndexError for the end.


class AroundBlocks(NamedTuple):
    """A pass of the whole model in which no block runs. It ends at the first, unless the last one's output is given."""

    structure: Structure
    batch: Call
    output: Tensor | None = None

    def run(self, model: nn.Module) -> Any:
        with self.structure.skipping_blocks(self.output) if self.output is not None else self.structure.stopping():
            return self.batch.run(model)


class Chain:
    """Every block's arguments, and the hidden states that enter block number `position`.

    `quantized` has come through the blocks as they were finished, and `original` through the unrounded ones, for a
    method that follows those too. Otherwise the two are one list.
    """

    def __init__(self, structure: Structure, batches: Sequence[Call], shelf: Shelf) -> None:
        self._structure = structure
        self._shelf = shelf
        self.batches = batches
        self.position = 0
        self.original: list[Shelved] = []
        self._arguments: list[list[Call]] = []
        earlier: list[Shelved] = []
        for batch in batches:
            calls = structure.block_calls(batch)
            self.original.append(shelf.put(calls[0].first))
            self._arguments.append(self._shelved([call.with_first(None) for call in calls], earlier))
        self.quantized = self.original

    def _shelved(self, calls: list[Call], earlier: list[Shelved]) -> list[Call]:
        """Blocks share masks and position tables, and batches mostly have equal ones, which are so held once."""
        tensors = {id(leaf): leaf for leaf in _compat.tree_leaves(calls) if is_plain(leaf)}
        places = {
            key: earlier[index]
            if index < len(earlier) and _alike(earlier[index].get(), tensor)
            else self._shelf.put(tensor)
            for index, (key, tensor) in enumerate(tensors.items())
        }
        earlier[:] = places.values()
        return _compat.tree_map_only(is_plain, lambda tensor: places[id(tensor)], calls)

    def restart_quantized(self) -> None:
        """Takes the first block's inputs again, from a model whose earlier weights are rounded."""
        self.quantized = [self._shelf.put(self._structure.block_calls(batch)[0].first) for batch in self.batches]

    def calls(self, states: Sequence[Shelved]) -> Passes:
        """Those of the block at `position`."""
        arguments = [calls[self.position] for calls in self._arguments]
        return Passes(len(states), lambda batch: fetched(arguments[batch].with_first(states[batch])))

    def calls_after(self, states: Sequence[Shelved]) -> Passes:
        """Those of the whole model, once the chain has passed its last block."""
        return Passes(
            len(states), lambda batch: AroundBlocks(self._structure, self.batches[batch], states[batch].get())
        )

    def advance(self, original: list[Shelved], quantized: list[Shelved]) -> None:
        self.position += 1
        self.original = original or quantized
        self.quantized = quantized

    def state(self, batch: int) -> dict[str, Any]:
        """All that the earlier blocks have left for the later ones, as tensors in plain containers."""
        return {
            "original": None if self.original is self.quantized else self.original[batch].get(),
            "quantized": self.quantized[batch].get(),
            "shared": [dict(mapping) for mapping in self._shared(batch)],
        }

    def restore(self, position: int, read_state: Callable[[int], dict[str, Any]]) -> None:
        self.position = position
        self.original = []
        self.quantized = []
        for batch, state in enumerate(map(read_state, range(len(self.batches)))):
            if state["original"] is not None:
                self.original.append(self._shelf.put(state["original"]))
            self.quantized.append(self._shelf.put(state["quantized"]))
            for mapping, content in zip(self._shared(batch), state["shared"], strict=True):
                mapping.update(content)
        self.original = self.original or self.quantized

    def _shared(self, batch: int) -> list[MutableMapping[Any, Any]]:
        """Arguments that blocks write to. In one, Gemma 4's leave their keys and values for later blocks."""
        leaves = _compat.tree_leaves(self._arguments[batch])
        return list({id(leaf): leaf for leaf in leaves if isinstance(leaf, MutableMapping)}.values())


def _alike(a: Tensor, b: Tensor) -> bool:
    return (a.dtype, a.device, a.stride()) == (b.dtype, b.device, b.stride()) and torch.equal(a, b)
