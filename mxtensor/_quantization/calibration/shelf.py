"""Holds activations between passes: in the CPU's memory while there is room, and after that in files."""

from __future__ import annotations

import io
import weakref
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mxtensor import _compat


class Shelved:
    """A tensor on a shelf. Its room is free again once this is dropped."""

    def __init__(self, place: Tensor | Path, like: Tensor) -> None:
        self._place = place
        self._device = like.device
        self.nbytes = like.nbytes

    def get(self) -> Tensor:
        """On its old device. It may be the shelf's own tensor, so it must not be written to."""
        tensor = torch.load(self._place, weights_only=True) if isinstance(self._place, Path) else self._place
        return tensor.to(self._device)


class Shelf:
    """Beyond `room` bytes, tensors go to files in `folder`. Without a folder there is no limit."""

    def __init__(self, folder: Path | None = None, room: int = 0) -> None:
        self._folder = folder
        self._room = room
        self._numbers = count()

    def put(self, tensor: Tensor, copy: bool = False) -> Shelved:
        """Without `copy`, the caller gives the tensor up."""
        is_part = tensor.untyped_storage().nbytes() > tensor.nbytes
        own = tensor.detach().to("cpu", copy=copy or is_part)
        size = own.untyped_storage().nbytes()
        if self._folder is None or size <= self._room:
            shelved = Shelved(own, tensor)
            self._add_room(-size)
            weakref.finalize(shelved, self._add_room, size)
        else:
            path = self._folder / f"activations-{next(self._numbers)}"
            shelved = Shelved(path, tensor)
            weakref.finalize(shelved, path.unlink, missing_ok=True)
            _spill(own, path)
        return shelved

    def put_all(self, tree: Any) -> Any:
        """The same structure, with its plain tensors shelved."""
        return _compat.tree_map_only(is_plain, self.put, tree)

    def _add_room(self, size: int) -> None:
        self._room += size


def is_plain(leaf: object) -> bool:
    return type(leaf) is Tensor and leaf.layout == torch.strided and not leaf.is_nested


def fetched(tree: Any) -> Any:
    """The same structure, with tensors in place of what is shelved."""
    return _compat.tree_map_only(Shelved, Shelved.get, tree)


def serialized(content: Any) -> memoryview:
    """What `torch.save` writes. Given a file itself, it reports a full disk as an error of its archive."""
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getbuffer()


def _spill(tensor: Tensor, path: Path) -> None:
    try:
        path.write_bytes(serialized(tensor))
    except OSError as error:
        remedy = "no finished block is lost, so make room if the disk is full and run the same command again"
        raise OSError(error.errno, f"cannot keep activations in {path.parent}: {error.strerror}; {remedy}") from error
