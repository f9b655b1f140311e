"""Views. Their parts are views of the base's parts, so `copy_` writes through them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from mxtensor import _compat
from mxtensor._layouts import CANONICAL, block_count, row_bytes
from mxtensor._ops.library import check_not_freed
from mxtensor._tensor.base import BlockScaledTensor, Parts, handles
from mxtensor._tensor.pointers import has_values

aten = torch.ops.aten


def map_rows(q: BlockScaledTensor, function: Callable[[Tensor], Tensor], axis: int) -> Parts:
    """Applies an operation that leaves blocks alone to each canonical part, as if it were `q`.

    `axis` is where the operation leaves the blocked axis.
    """

    def apply(part: Tensor) -> Tensor:
        moved = function(part if q.axis == part.dim() - 1 else part.movedim(-1, q.axis))
        return moved if axis == moved.dim() - 1 else moved.movedim(axis, -1)

    return q._arranged(CANONICAL)._parts.map(apply)


def _view(q: BlockScaledTensor, function: Callable[[Tensor], Tensor], axis: int) -> BlockScaledTensor:
    like, q = function(q._twin()), q._arranged(CANONICAL)
    return q._replace(map_rows(q, function, axis), like, axis=axis)


def wrap_dim(dim: int, dimensions: int) -> int:
    if not -dimensions <= dim < dimensions:
        raise IndexError(f"Dimension out of range (expected to be in [{-dimensions}, {dimensions - 1}], but got {dim})")
    return dim % dimensions


@handles(aten.detach.default, aten.alias.default)
def alias(q: BlockScaledTensor) -> BlockScaledTensor:
    return q._replace(q._parts.map(Tensor.detach))


@handles(aten.permute.default)
def permute(q: BlockScaledTensor, dims: Sequence[int]) -> BlockScaledTensor:
    order = [wrap_dim(dim, q.dim()) for dim in dims]
    if sorted(order) != list(range(q.dim())):
        raise RuntimeError(f"permute: {tuple(dims)} is not an order of {q.dim()} dimensions")
    rows = [dim for dim in order if dim != q.axis]
    if rows != sorted(rows):
        return _view(q, lambda t: t.permute(order), order.index(q.axis))
    # Only the blocked axis moves, and the parts keep it last anyway.
    shape, strides = q.shape, q.stride()
    spec = q._spec._replace(axis=order.index(q.axis))
    return q._wrap(q._parts, spec, [shape[dim] for dim in order], q.dtype, [strides[dim] for dim in order])


@handles(aten.transpose.int)
def transpose(q: BlockScaledTensor, dim0: int, dim1: int) -> BlockScaledTensor:
    order = list(range(q.dim()))
    dim0, dim1 = wrap_dim(dim0, q.dim()), wrap_dim(dim1, q.dim())
    order[dim0], order[dim1] = dim1, dim0
    return permute(q, order)


@handles(aten.t.default)
def t(q: BlockScaledTensor) -> BlockScaledTensor:
    if q.dim() > 2:
        raise RuntimeError(f"t() expects a tensor with <= 2 dimensions, but self is {q.dim()}D")
    return transpose(q, 0, -1)


@handles(aten.select.int)
def select(q: BlockScaledTensor, dim: int, index: int) -> Any:
    dim = wrap_dim(dim, q.dim())
    if dim == q.axis:
        return NotImplemented
    if dim == 0 and q.dim() > 2:  # A matrix of a stack, in whichever layout.
        return q._replace(q._parts.map(lambda part: part[index]), q._twin()[index], axis=q.axis - 1)
    return _view(q, lambda t: t.select(dim, index), q.axis - (dim < q.axis))


@handles(aten.slice.Tensor)
def slice_(q: BlockScaledTensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    dim = wrap_dim(dim, q.dim())
    if dim != q.axis:
        return _view(q, lambda t: aten.slice(t, dim, start, end, step), q.axis)
    like, length, format = aten.slice(q._twin(), dim, start, end, step), q.shape[dim], q.format
    count = like.shape[dim]
    if count == length:
        return q._replace(like=like)
    start = 0 if start is None or count == 0 else max(start + length, 0) if start < 0 else start
    if start % format.block or (step != 1 and count > 1):
        return NotImplemented
    q = q._arranged(CANONICAL)
    parts = q._parts._replace(
        data=q._data.narrow(-1, row_bytes(format, start), row_bytes(format, count)),
        scale=q._scale.narrow(-1, block_count(format, start), block_count(format, count)),
    )
    cuts_a_block = bool(count % format.block != 0 and start + count != length)
    return q._replace(parts, like, shares_rows=True, read_only=q._spec.read_only or cuts_a_block)


@handles(aten.split_with_sizes.default, aten.unsafe_split_with_sizes.default)
def split_with_sizes(q: BlockScaledTensor, sizes: Sequence[int], dim: int = 0) -> Any:
    q._twin().split_with_sizes(sizes, dim)
    pieces = [slice_(q, dim, start, end) for start, end in pairwise(accumulate(sizes, initial=0))]
    return NotImplemented if any(piece is NotImplemented for piece in pieces) else pieces


@handles(aten.split.Tensor, aten.unsafe_split.Tensor)
def split(q: BlockScaledTensor, size: int, dim: int = 0) -> Any:
    return split_with_sizes(q, [piece.shape[dim] for piece in q._twin().split(size, dim)], dim)


@handles(aten.unbind.int)
def unbind(q: BlockScaledTensor, dim: int = 0) -> Any:
    if wrap_dim(dim, q.dim()) == q.axis:
        return NotImplemented
    return [select(q, dim, index) for index in range(q.shape[dim])]


@handles(aten.unsqueeze.default)
def unsqueeze(q: BlockScaledTensor, dim: int) -> BlockScaledTensor:
    dim = wrap_dim(dim, q.dim() + 1)
    return _view(q, lambda t: t.unsqueeze(dim), q.axis + (dim <= q.axis))


@handles(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def squeeze(q: BlockScaledTensor, dim: int | Sequence[int] | None = None) -> Any:
    asked = range(q.dim()) if dim is None else [dim] if isinstance(dim, int) else dim
    dims = [wrap_dim(d, q.dim()) for d in asked]
    dims = [d for d in dims if q.shape[d] == 1]
    if q.axis in dims:
        return NotImplemented
    return _view(q, lambda t: t.squeeze(dims), q.axis - sum(d < q.axis for d in dims))


@handles(aten.expand.default)
def expand(q: BlockScaledTensor, size: Sequence[int], *, implicit: bool = False) -> Any:
    like = q._twin().expand(size)
    axis = q.axis + like.dim() - q.dim()
    if like.shape[axis] != q.shape[q.axis]:
        return NotImplemented
    if like.dim() == q.dim() and like.shape == q.shape:
        return q._replace(like=like)
    q, rows = q._arranged(CANONICAL), _without(like.shape, axis)
    return q._replace(q._parts.map(lambda part: part.expand(*rows, part.shape[-1])), like, axis=axis)


def _without(shape: Sequence[int], axis: int) -> tuple[int, ...]:
    return (*shape[:axis], *shape[axis + 1 :])


@handles(_compat.aten_unsafe_view)  # And aten.view, through distributed.py.
def view(q: BlockScaledTensor, size: Sequence[int]) -> Any:
    like, length, block = q._twin().view(size), q.shape[q.axis], q.format.block
    if like.dim() == q.dim() and like.shape == q.shape:
        return q._replace(like=like)
    check_not_freed(*q._parts)  # They may have to be copied.
    after = math.prod(q.shape[q.axis + 1 :])
    axes = [axis for axis in reversed(range(like.dim())) if math.prod(like.shape[axis + 1 :]) == after]
    for axis in axes:
        if like.shape[axis] == length and math.prod(like.shape[:axis]) == math.prod(q.shape[: q.axis]):
            return _reshaped(q._arranged(CANONICAL), like, axis)
    # All but the outermost of those axes have size 1.
    if axes and length % block == 0 and like.shape[axes[-1]] % block == 0 and like.numel() != 0:
        return _reblocked(q._arranged(CANONICAL), like, axes[-1])
    return NotImplemented


def _all_alias(parts: Sequence[Tensor], sources: Sequence[Tensor]) -> bool:
    return all(map(_compat.is_alias_of, parts, sources))


def _reshaped(q: BlockScaledTensor, like: Tensor, axis: int) -> BlockScaledTensor:
    """The same rows, arranged in other dimensions."""
    parts = q._parts.map(lambda part: part.reshape(*_without(like.shape, axis), part.shape[-1]))
    copied = not _all_alias(parts.present(), q._parts.present())
    return q._replace(parts, like, axis=axis, read_only=q._spec.read_only or copied)


def _reblocked(q: BlockScaledTensor, like: Tensor, axis: int) -> Any:
    """The same blocks, in rows of another length."""
    length, new_length = q.shape[q.axis], like.shape[axis]
    # The runs of values that stay together. A longer one saves copying a scale for each value.
    run = math.gcd(length, new_length) if q.format.block == 1 and has_values(q._data) else q.format.block
    runs, new_runs = length // run, new_length // run

    def regroup(part: Tensor) -> Tensor:
        width = part.shape[-1] // runs
        by_run = part.unflatten(-1, (runs, width)).movedim(-2, q.axis)
        by_run = by_run.reshape(*like.shape[:axis], new_runs, *like.shape[axis + 1 :], width)
        return by_run.movedim(axis, -2).flatten(-2)

    per_row: list[Tensor | None] = []
    for part in q._parts[2:]:
        if part is not None:
            per_run = regroup(part.expand(*part.shape[:-1], runs))
            part = per_run[..., :1]
            # Rows that join must agree on their scale.
            if runs % new_runs and not (has_values(part) and torch.equal(part.expand_as(per_run), per_run)):
                return NotImplemented
        per_row.append(part)
    parts = Parts(regroup(q._data), regroup(q._scale), *per_row)
    copied = not _all_alias(parts.present(), q._parts.present())
    return q._replace(parts, like, axis=axis, shares_rows=True, read_only=q._spec.read_only or copied)


@handles(aten.as_strided.default)
def as_strided(q: BlockScaledTensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None) -> Any:
    # torch restates a tensor's own geometry this way when it rebuilds a view.
    if tuple(size) == q.shape and tuple(stride) == q.stride() and not offset:
        return alias(q)
    return NotImplemented
