"""Packed weights under FSDP2 and DTensor: the collectives move bytes, and shards stay packed."""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from mxtensor import _compat
from mxtensor._layouts import CANONICAL, divide_up, pack_codes, unpack_codes
from mxtensor._tensor import copies, views
from mxtensor._tensor.base import OPERATOR_HANDLERS, BlockScaledTensor, handles
from mxtensor._tensor.fallback import run_on_decoded
from mxtensor._tensor.pointers import WithoutMemory

aten = torch.ops.aten
_dense_zeros = OPERATOR_HANDLERS[aten.new_zeros.default]


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


@handles(aten.new_zeros.default)
def new_zeros(q: BlockScaledTensor, size: Sequence[int], **options: Any) -> Tensor:
    """Dense, except in the shape of a shard: FSDP2 copies each shard into `param.new_zeros(...)`."""
    is_shard = len(size) == q.dim() > 1 and tuple(size[1:]) == q.shape[1:]
    if is_shard and q.axis == 0 and size[0] not in (0, q.shape[0]):
        is_shard = size[0] % q.format.block == 0 and q.shape[0] % size[0] == 0
    if not (is_shard and _is_distributed()) or options.get("dtype") or options.get("device"):
        return _dense_zeros(q, size, **options)
    return copies.zeros(q, q._twin().new_zeros(size), None, options.get("pin_memory"))


class _Flattened(WithoutMemory):
    """A flat view that decodes when it is read. FSDP2 keeps one of every shard, and never reads it."""

    source: BlockScaledTensor
    __torch_function__ = _compat.no_torch_function  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _compat.in_dispatch(run_on_decoded, func, args, kwargs or {})

    @property
    def _data(self) -> Tensor:  # type: ignore[override]
        return self.source._data

    def dequantize(self) -> Tensor:
        return self.source.dequantize().flatten()


@handles(aten.view.default)
def view(q: BlockScaledTensor, size: Sequence[int]) -> Any:
    result = views.view(q, size)
    # A view that copies must follow its base, and one that joins scaled rows would stop a write to just some of them.
    if (result is NotImplemented or result._spec.read_only) and list(size) == [-1] and _is_distributed():
        result = _compat.make_wrapper_subclass(_Flattened, (q.numel(),), dtype=q.dtype, device=q.device)  # type: ignore[arg-type]
        _compat.forbid_data_ptr(result)
        result.source = q._as_it_is()
    return result


@handles(aten.constant_pad_nd.default)
def pad(q: BlockScaledTensor, widths: Sequence[int], value: float = 0) -> Any:
    """Zeros after the last row or column, which uneven shards get."""
    if value != 0 or any(widths[::2]) or min(widths, default=0) < 0:
        return NotImplemented
    like = F.pad(q._twin(), widths)
    padded, source = copies.zeros(q, like, None, False), q._arranged(CANONICAL)._parts
    if q.shape[q.axis] % q.format.padding:  # A short block's padding is about to show.
        bits, length = q.format.element.bits, q.shape[q.axis]
        codes = F.pad(unpack_codes(source.data, bits)[..., :length], (0, -length % q.format.padding))
        source = source._replace(data=pack_codes(codes, bits))
    for old, new in zip(source.present(), padded._parts.present(), strict=True):
        new[tuple(map(slice, old.shape))] = old
    return padded


def _by_part(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """The tensors' data, then their scales, and so on."""
    packed = [q for q in tensors if isinstance(q, BlockScaledTensor)]
    if len(packed) != len(tensors):
        raise RuntimeError("a collective cannot mix packed and dense tensors; pack all of them, or none")
    return [list(same) for same in zip(*(q._parts.present() for q in packed), strict=True)]


def _receive_parts(operator: Any, targets: Sequence[Any], senders: Sequence[Any] | None, *options: Any) -> Any:
    sent = [_by_part(tensors) for tensors in senders or ()]
    received = [copies.clone(q) if isinstance(q, BlockScaledTensor) else q for q in targets]
    for index, buffers in enumerate(_by_part(received)):
        inputs = [[part.contiguous() for part in tensors[index]] for tensors in sent]
        _, work = operator(buffers, *(() if senders is None else (inputs,)), *options)
        if work is not None:
            work.wait()
    for target, values in zip(targets, received, strict=True):
        target.copy_(values)  # A target may be a view, or have some.
    return list(targets), work


@handles("c10d::broadcast_")
def broadcast(tensors: Sequence[Tensor], *options: Any) -> Any:
    return _receive_parts(torch.ops.c10d.broadcast_.default, tensors, None, *options)


@handles("c10d::scatter_")
def scatter(outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], *options: Any) -> Any:
    return _receive_parts(torch.ops.c10d.scatter_.default, outputs, inputs, *options)


@handles("_c10d_functional::all_gather_into_tensor")
def all_gather(q: BlockScaledTensor, size: int, group: Any) -> Tensor:
    functional, q = _compat.functional_collectives, q._arranged(CANONICAL)
    stacked = q._parts.map(
        lambda part: functional.wait_tensor(functional.all_gather_into_tensor(part[None].contiguous(), size, group))
    )
    return torch.cat([q._replace(stacked.map(itemgetter(rank))) for rank in range(size)])


@handles("_c10d_functional::wait_tensor", "_c10d_functional::_wrap_tensor_autograd")
def already_gathered(q: BlockScaledTensor) -> BlockScaledTensor:
    return views.alias(q)


def fsdp_pre_all_gather(
    self: BlockScaledTensor, mesh: Any, outer_size: torch.Size, outer_stride: Any, module: Any, mp_policy: Any
) -> tuple[tuple[Tensor, ...], Any]:
    """Sends the shard's parts as one string of bytes."""
    rows = divide_up(outer_size[0], mesh.size())
    shard = pad(self, [0, 0] * (self.dim() - 1) + [0, rows - self.shape[0]]) if rows != self.shape[0] else self
    parts = shard._arranged(CANONICAL)._parts
    message = torch.cat([part.contiguous().flatten().view(torch.uint8) for part in parts.present()])
    facts = [part.shape for part in parts.present()], outer_size, mesh.size()
    if outer_size[0] % mesh.size() == 0:
        return (message,), facts
    # FSDP2 insists that whatever an uneven shard sends has the padded shard's logical shape.
    return F.pad(message, (0, -len(message) % shard.numel())).view(-1, *shard.shape).unbind(), facts


def fsdp_post_all_gather(
    self: BlockScaledTensor, outputs: Sequence[Tensor], facts: Any, dtype: torch.dtype, *, out: Any = None
) -> tuple[Tensor, tuple[Tensor, ...]] | None:
    shapes, size, ranks = facts
    by_rank = [output.view(ranks, -1) for output in outputs]
    messages = by_rank[0] if len(by_rank) == 1 else torch.cat(by_rank, 1)
    joined: list[Tensor] = []
    start = 0
    for index, (part, shape) in enumerate(zip(self._parts.present(), shapes, strict=True)):
        count = math.prod(shape) * part.itemsize
        shards = messages[:, start : start + count].flatten().clone().view(part.dtype).view(ranks, *shape)
        start += count
        if self.axis != 0:
            joined.append(shards.flatten(0, 1)[: size[0]])
        else:  # Every shard has a piece of each row, and all of its outer scales.
            joined.append(torch.cat(shards.unbind(), -1) if index < 2 else shards[0].clone())
    if out is not None:
        for old, new in zip(_compat.local_tensor(out)._parts.present(), joined, strict=True):
            old.data.copy_(new)  # Through .data, since backward has saved these very tensors.
        return None
    remaining = iter(joined)
    whole = copies.owning(
        self, self._parts.map(lambda _: next(remaining)), self._twin().new_empty(size, dtype=dtype), layout=CANONICAL
    )
    return whole, tuple(whole._parts.present())


BlockScaledTensor.fsdp_pre_all_gather = fsdp_pre_all_gather  # type: ignore[attr-defined]
BlockScaledTensor.fsdp_post_all_gather = fsdp_post_all_gather  # type: ignore[attr-defined]
