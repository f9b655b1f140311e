"""Keeps views that had to copy something in step with their base.

Such a view holds decoded values, or scales in another order. What follows a write is recorded on the storages
themselves: they are what all views have in common, and a weak reference to a tensor would stop `Module.to`.
"""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Makes the copies again from the base, in the same order. It returns none if they can no longer hold its values.
Remake = Callable[[], Sequence[Tensor]]


class _Follower:
    def __init__(self, copies: Sequence[Tensor], remake: Remake, codes: Sequence[Tensor]) -> None:
        self.storages = [weakref.ref(copy.untyped_storage()) for copy in copies]
        self.remake = remake
        self.versions = [_version_of(tensor) for tensor in codes]

    def refresh(self) -> bool:
        fresh = self.remake()
        if len(fresh) != len(self.storages):
            return False
        torch.autograd.graph.increment_version(self.versions)
        storages = [reference() for reference in self.storages]
        for storage, tensor in zip(storages, fresh, strict=True):
            if storage is not None:
                storage.copy_(tensor.untyped_storage())
        return all(_refresh(storage) for storage in storages if storage is not None)


def _version_of(tensor: Tensor) -> Tensor:
    """A tensor that shares this one's version counter, and does not keep its memory alive."""
    counter = tensor.detach()
    counter.data = tensor.new_empty(0)
    return counter


def follow(base_codes: Tensor, copies: Sequence[Tensor], remake: Remake, codes: Sequence[Tensor] = ()) -> None:
    """Has each write to `base_codes` fill `copies` again. `codes` are those of them that a product may save."""
    follower = _Follower(copies, remake, codes)
    for copy in copies:
        vars(copy.untyped_storage())["follows"] = follower  # It lives as long as any of them.
    followers = vars(base_codes.untyped_storage()).setdefault("followers", weakref.WeakKeyDictionary())
    followers[follower] = None  # In order, since a later one may be made from an earlier one.


def _followers(storage: torch.UntypedStorage) -> list[_Follower]:
    return list(vars(storage).get("followers", ()))


def _refresh(storage: torch.UntypedStorage) -> bool:
    return all(follower.refresh() for follower in _followers(storage))


def is_followed(codes: Tensor) -> bool:
    return bool(_followers(codes.untyped_storage()))


def has_copies_of(codes: Tensor) -> bool:
    """Whether a packed view holds these codes in a storage of its own."""
    return any(follower.versions for follower in _followers(codes.untyped_storage()))


def refresh(codes: Tensor) -> bool:
    """Brings every follower of these codes up to date. False if one cannot hold the new values."""
    return _refresh(codes.untyped_storage())
