"""Sends tokens to the ranks that hold their experts, and brings the results back."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mxtensor._formats import FORMATS, Format
from mxtensor._layouts import Packed, divide_up, row_bytes
from mxtensor._ops import casts
from mxtensor.training._recipe import Recipe, as_recipe, format_of

Wire = tuple[str, str] | None  # The format and scale rule in which rows travel, or None for as they are.


class Hop(NamedTuple):
    """One all-to-all: the rows `before` are sent, and the rows `after` of what arrives are kept."""

    group: Any
    before: Tensor
    sent: list[int]
    received: list[int]
    after: Tensor

    def reversed(self) -> Hop:
        return Hop(self.group, _inverse(self.after), self.received, self.sent, _inverse(self.before))


class Route(NamedTuple):
    """The way back from the experts, for `combine`. Its fields are private."""

    order: Tensor  # The choices, sorted by expert.
    shape: torch.Size  # Of the choices.
    hop: Hop | None  # None where there is one rank.
    gradient_wire: Wire


class Dispatched(NamedTuple):
    """This rank's tokens, sorted by expert; their `offs` for `grouped_mm`; and the way back, for `combine`."""

    tokens: Tensor
    offs: Tensor
    route: Route


def _ranks(group: Any) -> int:
    return dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1


def local_experts(num_experts: int, group: Any = None) -> range:
    """The experts that this rank holds: its piece of `torch.chunk`, as with `Shard(0)`. It may be empty.

    Args:
        num_experts: The number on all ranks together.
        group: The process group that shares the experts; by default, every rank.
    """
    if num_experts < 1:
        raise ValueError(f"num_experts must be at least 1, not {num_experts}")
    ranks = _ranks(group)
    share, rank = divide_up(num_experts, ranks), dist.get_rank(group) if ranks > 1 else 0
    return range(min(rank * share, num_experts), min((rank + 1) * share, num_experts))


def _wire(recipe: Recipe | None, gradients: bool) -> Wire:
    """Rows travel packed where every product that reads them would round them to 8 bits anyway.

    Casting such values again, along either axis, changes only those that fall among its subnormals.
    """
    if recipe is None or recipe.quantization_aware or recipe.hadamard or (gradients and recipe.stochastic_rounding):
        return None
    format, readers = format_of(recipe, gradients), ("input_gradient" if gradients else "output", "weight_gradient")
    if format.element.bits != 8 or any(product in recipe.high_precision for product in readers):
        return None
    return format.name, str(recipe.scale_rule)


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def _send(rows: Tensor, hop: Hop, wire: Wire, copies: int = 1) -> Tensor:
    """`hop.before` counts each row `copies` times. Rows are packed once, and reordered while they are small."""
    payload, width = rows, rows.shape[1]
    if wire is not None:
        packed = casts.pack(rows, FORMATS[wire[0]], wire[1], None)
        payload = torch.cat((packed.data, packed.scale), 1)
    arrived = payload.new_empty((sum(hop.received), payload.shape[1]))
    dist.all_to_all_single(arrived, payload.index_select(0, hop.before // copies), hop.received, hop.sent, hop.group)
    if wire is None:
        return arrived.index_select(0, hop.after)
    format = FORMATS[wire[0]]
    data, scale = arrived.tensor_split([row_bytes(format, width)], 1)
    parts = data.index_select(0, hop.after), scale.index_select(0, hop.after)
    return casts.unpack(Packed(*parts, None, format, width), rows.dtype)


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, hop: Hop, copies: int, wire: Wire, gradient_wire: Wire) -> Tensor:
        ctx.hop, ctx.copies, ctx.wire = hop, copies, gradient_wire
        return _send(rows, hop, wire, copies)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows = _send(grad, ctx.hop.reversed(), ctx.wire)
        return rows if ctx.copies == 1 else rows.unflatten(0, (-1, ctx.copies)).sum(1), None, None, None, None


def _count(choices: Tensor, num_experts: int) -> Tensor:
    """Tokens for each expert, and then the number of choices that name none."""
    bins = torch.where((choices >= 0) & (choices < num_experts), choices, num_experts)
    return choices.new_zeros(num_experts + 1).scatter_add_(0, bins, torch.ones_like(bins))


def _refuse_strays(strays: int, num_experts: int) -> None:
    if strays:
        raise ValueError(f"{strays} of the chosen experts are outside 0 to {num_experts - 1}; check num_experts")


def _plan_hop(order: Tensor, counts: Tensor, group: Any) -> tuple[Hop, Tensor]:
    """The way to the experts, and how many tokens each local one receives."""
    ranks, num_experts = _ranks(group), len(counts) - 1
    gathered = [torch.empty_like(counts) for _ in range(ranks)]
    dist.all_gather(gathered, counts, group)
    table = torch.stack(gathered)
    on_host = table.tolist()  # all_to_all takes its sizes from the host.
    _refuse_strays(sum(row.pop() for row in on_host), num_experts)  # Every rank raises, so none is left waiting.
    mine, share, own = local_experts(num_experts, group), divide_up(num_experts, ranks), on_host[dist.get_rank(group)]
    sent = [sum(own[rank * share : (rank + 1) * share]) for rank in range(ranks)]
    received = [sum(row[mine.start : mine.stop]) for row in on_host]
    incoming = table[:, mine.start : mine.stop]
    experts = torch.arange(len(mine), device=order.device).repeat(ranks)
    after = experts.repeat_interleave(incoming.flatten(), output_size=sum(received)).argsort(stable=True)
    return Hop(group, order, sent, received, after), incoming.sum(0)


def dispatch(
    tokens: Tensor, experts: Tensor, num_experts: int, group: Any = None, recipe: str | Format | Recipe | None = "mxfp8"
) -> Dispatched:
    """Sends each token to the ranks that hold its experts. It is differentiable.

    Every rank of `group` must call it, and `combine`, even with no tokens. Without a process group it only sorts.

    Args:
        tokens: Of shape (count, width).
        experts: The indices that each token goes to, of shape (count,) or (count, k).
        num_experts: The number on all ranks together.
        group: The process group that shares the experts; by default, every rank.
        recipe: The one that the experts use, or None. Tokens, and their results' gradients, travel in MXFP8
            where it would quantize them so.
    """
    recipe = None if recipe is None else as_recipe(recipe)
    if tokens.dim() != 2 or experts.dim() not in (1, 2) or len(experts) != len(tokens) or 0 in experts.shape[1:]:
        raise ValueError(
            "dispatch takes tokens of shape (count, width) and experts of shape (count,) or (count, k), "
            f"but got {tuple(tokens.shape)} and {tuple(experts.shape)}"
        )
    if experts.is_floating_point() or experts.dtype == torch.bool:
        raise TypeError(f"experts must be integer indices, such as topk's, not {experts.dtype}")
    choices, copies = experts.flatten().long(), math.prod(experts.shape[1:])
    order, counts, hop = choices.argsort(stable=True), _count(choices, num_experts), None
    if _ranks(group) > 1:
        hop, counts = _plan_hop(order, counts, group)
        arrived = Exchange.apply(tokens, hop, copies, _wire(recipe, gradients=False), None)
    else:
        if counts.is_cpu and not torch.compiler.is_compiling():
            _refuse_strays(int(counts[-1]), num_experts)
        arrived, counts = tokens.index_select(0, order // copies), counts[:-1]
    route = Route(order, experts.shape, hop, _wire(recipe, gradients=True))
    return Dispatched(arrived, counts.cumsum(0, dtype=torch.int32), route)


def combine(outputs: Tensor, dispatched: Dispatched) -> Tensor:
    """Returns the experts' results to their tokens, as (count, width) or (count, k, width), for the caller to mix.

    Args:
        outputs: One row for each of `dispatched.tokens`, in the same order.
        dispatched: What `dispatch` returned.
    """
    route = dispatched.route
    if outputs.dim() != 2 or len(outputs) != len(dispatched.tokens):
        raise ValueError(
            f"combine takes one row for each of the {len(dispatched.tokens)} dispatched tokens, "
            f"but got shape {tuple(outputs.shape)}"
        )
    if route.hop is None:
        returned = outputs.index_select(0, _inverse(route.order))
    else:
        returned = Exchange.apply(outputs, route.hop.reversed(), 1, None, route.gradient_wire)
    return returned.view(*route.shape, outputs.shape[1])
