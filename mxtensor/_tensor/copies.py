"""Operations that make a new packed tensor from whole blocks: moves, joins and gathers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mxtensor import _compat
from mxtensor._backends.interface import describe_device
from mxtensor._backends.selection import preferred_layout
from mxtensor._formats import FLOAT_DTYPES
from mxtensor._layouts import CANONICAL, block_count, row_bytes
from mxtensor._tensor import views
from mxtensor._tensor.base import BlockScaledTensor, Parts, handles
from mxtensor._tensor.pointers import has_values
from mxtensor._tensor.views import map_rows, wrap_dim

aten = torch.ops.aten


def owning(q: BlockScaledTensor, parts: Parts, like: Tensor | None = None, **changes: Any) -> BlockScaledTensor:
    """A tensor like `q` around parts that are its own."""
    return q._replace(parts.map(Tensor.contiguous), like, shares_rows=False, read_only=False, **changes)


def _gathered(q: BlockScaledTensor, function: Callable[[Tensor], Tensor], axis: int) -> BlockScaledTensor:
    parts = map_rows(q, function, axis)
    rows = parts.data.shape[:-1]
    like = torch.empty((*rows[:axis], q.shape[q.axis], *rows[axis:]), dtype=q.dtype, device="meta")
    return owning(q, parts, like, axis=axis, layout=CANONICAL)


@handles(aten.clone.default)
def clone(q: BlockScaledTensor, *, memory_format: torch.memory_format | None = None) -> BlockScaledTensor:
    parts = q._parts.map(lambda part: part.clone(memory_format=torch.contiguous_format))
    return owning(q, parts, aten.clone(q._twin(), memory_format=memory_format))


def _stays_packed(dtype: torch.dtype | None, layout: torch.layout | None) -> bool:
    return dtype in (None, *FLOAT_DTYPES) and layout in (None, torch.strided)


@handles(_compat.aten_to_copy)
def to_copy(
    q: BlockScaledTensor,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    memory_format: torch.memory_format | None = None,
    **placement: Any,
) -> Any:
    if not _stays_packed(dtype, layout):
        return NotImplemented
    parts = q._parts.map(lambda part: _compat.aten_to_copy(part, memory_format=torch.contiguous_format, **placement))
    moved = owning(q, parts, torch.empty_like(q._twin(), dtype=dtype, memory_format=memory_format))
    return moved if moved.device == q.device else in_preferred_layout(moved)


def in_preferred_layout(q: BlockScaledTensor) -> BlockScaledTensor:
    """`q` as its device's kernels like it best. The result may share `q`'s codes, so drop `q`."""
    if not has_values(q._data):
        return q
    shape = (*q._data.shape[:-1], q.shape[q.axis])
    layout = preferred_layout(describe_device(q.device), q.format, q.activations, shape)
    return q if layout == q._spec.layout else owning(q, q._arranged(layout)._parts, layout=layout)


def zeros(
    q: BlockScaledTensor, like: Tensor, device: torch.device | None, pin_memory: bool | None
) -> BlockScaledTensor:
    """Packed zeros of `q`'s kind, in the shape of `like`."""
    rows, length = (*like.shape[: q.axis], *like.shape[q.axis + 1 :]), like.shape[q.axis]
    widths = row_bytes(q.format, length), block_count(q.format, length), 1, 1

    def blank(part: Tensor | None, width: int) -> Any:
        if part is None:
            return None
        return part.new_full((*rows, width), int(part.is_floating_point()), device=device, pin_memory=bool(pin_memory))

    parts = Parts(*map(blank, q._parts, widths))
    if parts.input_scale is not None and has_values(q._data) and q.numel():
        parts.input_scale.fill_(float(q._input_scale.max()))  # type: ignore[union-attr]
    return owning(q, parts, like, layout=CANONICAL)


@handles(aten.empty_like.default)
def empty_like(
    q: BlockScaledTensor,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    pin_memory: bool | None = None,
    memory_format: torch.memory_format | None = None,
) -> Any:
    if not _stays_packed(dtype, layout):
        return NotImplemented
    return zeros(q, torch.empty_like(q._twin(), dtype=dtype, memory_format=memory_format), device, pin_memory)


def _from_geometry(operator: Any) -> None:
    # These read no values, so there is nothing to decode.
    @handles(operator)
    def create(q: BlockScaledTensor, *args: Any, device: torch.device | None = None, **kwargs: Any) -> Tensor:
        return operator(q._twin(), *args, device=device or q.device, **kwargs)


for _name in ("zeros_like", "ones_like", "full_like", "new_empty", "new_zeros", "new_ones", "new_full"):
    _from_geometry(getattr(aten, _name).default)


@handles(_compat.aten_pin_memory)
def pin_memory(q: BlockScaledTensor, device: torch.device | None = None) -> BlockScaledTensor:
    return owning(q, q._parts.map(lambda part: part.contiguous().pin_memory()))


@handles(aten.is_pinned.default)
def is_pinned(q: BlockScaledTensor, device: torch.device | None = None) -> bool:
    return all(part.is_pinned() for part in q._parts.present() if part.numel() or part is q._data)


@handles(aten.record_stream.default)
def record_stream(q: BlockScaledTensor, stream: torch.Stream) -> None:
    for part in q._parts.present():
        aten.record_stream(part, stream)


def _kind(tensor: Tensor) -> object:
    if not isinstance(tensor, BlockScaledTensor):
        return None
    spec = tensor._spec
    return spec.format, spec.axis, spec.activations, tensor._input_scale is None, tensor.dtype, tensor.dim()


@handles(aten.cat.default)
def cat(tensors: Sequence[Any], dim: int = 0) -> Any:
    first = tensors[0]
    if any(_kind(tensor) != _kind(first) for tensor in tensors):
        return NotImplemented
    like = torch.cat([q._twin() for q in tensors], dim)
    dim = wrap_dim(dim, first.dim())
    columns = list(zip(*[q._arranged(CANONICAL)._parts for q in tensors], strict=True))
    if dim != first.axis:
        joined = [None if same[0] is None else torch.cat(same, dim - (dim > first.axis)) for same in columns]
        return owning(first, Parts(*joined), like, layout=CANONICAL)  # type: ignore[arg-type]
    per_row = [same for same in columns[2:] if same[0] is not None]
    if any(q.shape[dim] % first.format.block for q in tensors[:-1]) or not all(
        has_values(part) and torch.equal(part, same[0]) for same in per_row for part in same
    ):
        return NotImplemented
    kept = [None if same[0] is None else same[0].clone() for same in columns[2:]]
    return owning(first, Parts(torch.cat(columns[0], -1), torch.cat(columns[1], -1), *kept), like, layout=CANONICAL)


@handles(aten.stack.default)
def stack(tensors: Sequence[Any], dim: int = 0) -> Any:
    if any(_kind(tensor) != _kind(tensors[0]) or tensor.shape != tensors[0].shape for tensor in tensors):
        return NotImplemented
    return cat([views.unsqueeze(q, dim) for q in tensors], dim)


@handles(aten.index_select.default)
def index_select(q: BlockScaledTensor, dim: int, index: Tensor) -> Any:
    if wrap_dim(dim, q.dim()) == q.axis:
        return NotImplemented
    return _gathered(q, lambda t: t.index_select(dim, index), q.axis)


@handles(aten.index.Tensor)
def index(q: BlockScaledTensor, indices: Sequence[Tensor | None]) -> Any:
    # Which dimensions are indexed, and how many dimensions the indices broadcast to.
    indexed: list[int] = []
    position = broadcast = 0
    for entry in indices:
        is_mask = entry is not None and entry.dtype in (torch.bool, torch.uint8)
        width = entry.dim() if entry is not None and is_mask else 1
        if entry is not None:
            indexed += range(position, position + width)
            broadcast = max(broadcast, 1 if is_mask else entry.dim())
        position += width
    if not indexed or q.axis in indexed:
        return NotImplemented
    adjacent = indexed[-1] - indexed[0] == len(indexed) - 1
    in_front = adjacent and q.axis < indexed[0]
    axis = q.axis if in_front else q.axis + broadcast - sum(dim < q.axis for dim in indexed)
    if adjacent and len(indices) == 1 and q.axis > 0 and indices[0] is not None and indices[0].dim() == 1:
        if indices[0].dtype in (torch.int32, torch.int64):  # Experts by id: whole slabs copy far faster.
            ids = torch.where(indices[0] < 0, indices[0] + q.shape[0], indices[0]).to(q.device)
            return index_select(q, 0, ids)
    return _gathered(q, lambda t: aten.index(t, indices), axis)


@handles(aten.flip.default)
def flip(q: BlockScaledTensor, dims: Sequence[int]) -> Any:
    if q.axis in [wrap_dim(dim, q.dim()) for dim in dims]:
        return NotImplemented
    return _gathered(q, lambda t: t.flip(list(dims)), q.axis)


@handles(aten.repeat.default)
def repeat(q: BlockScaledTensor, repeats: Sequence[int]) -> Any:
    axis = q.axis + len(repeats) - q.dim()
    if len(repeats) < q.dim() or repeats[axis] != 1:
        return NotImplemented
    return _gathered(q, lambda t: t.repeat(repeats), axis)


@handles(aten.embedding.default)
def embedding(weight: BlockScaledTensor, ids: Tensor, *gradient_options: Any, **more_options: Any) -> Any:
    if weight.dim() != 2 or weight.axis != 1:
        return NotImplemented
    rows = _gathered(weight, lambda t: t.index_select(0, ids.reshape(-1)), 1)
    return rows.dequantize().view(*ids.shape, weight.shape[1])
