"""Runs a layer on the local shards of DTensors. It imports nothing distributed until it meets one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


def is_sharded(tensor: Tensor | None) -> bool:
    return hasattr(tensor, "device_mesh")


def refuse(*operands: Tensor) -> None:
    if any(is_sharded(operand) for operand in operands):
        raise TypeError("a DTensor operand needs a DTensor weight to go with it; distribute that, or use .to_local()")


def maximum_over_shards(local: Tensor, weight: Any) -> Tensor:
    from torch.distributed.tensor import DTensor, Partial, Replicate

    placements = [Replicate() if placement.is_replicate() else Partial("max") for placement in weight.placements]
    return DTensor.from_local(local, weight.device_mesh, placements, run_check=False).full_tensor()


def splits_experts(stack: Any) -> bool:
    return is_sharded(stack) and any(placement.is_shard(0) for placement in stack.placements)


def with_all_experts(stack: Any) -> Tensor:
    """Gathers experts that are spread over ranks, as torch does where every rank has tokens for all of them."""
    from torch.distributed.tensor import Replicate

    if not splits_experts(stack):
        return stack
    return stack.redistribute(stack.device_mesh, [Replicate() if p.is_shard(0) else p for p in stack.placements])


def run_by_expert(product: Callable[..., Tensor], a: Any, b: Any, peers: Sequence[Any]) -> Tensor:
    """`product(a, b, peers=peers)` of two stacks, of which each rank multiplies the matrices of its own experts."""
    from torch.distributed.tensor import DTensor, Replicate

    mesh = b.device_mesh
    if not is_sharded(a):
        a = DTensor.from_local(a, mesh, [Replicate()] * mesh.ndim, run_check=False)
    placements = [placement if placement.is_shard(0) else Replicate() for placement in b.placements]
    local_a, local_b, *local_peers = (each.redistribute(mesh, placements).to_local() for each in (a, b, *peers))
    return _from_shards(product(local_a, local_b, peers=local_peers), mesh, placements, (*a.shape[:-1], b.shape[-1]))


def _from_shards(local: Tensor, mesh: Any, placements: list[Any], shape: tuple[int, ...]) -> Tensor:
    from torch.distributed.tensor import DTensor

    strides = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, run_check=False, shape=torch.Size(shape), stride=strides)


class Plan(NamedTuple):
    """Placements along one dimension of the mesh."""

    x: Any
    x_gradient: Any
    weight_gradient: Any
    out: Any


def _plan(x: Any, weight: Any, dimension: int) -> Plan:
    from torch.distributed.tensor import Partial, Replicate, Shard

    held, given, last = weight.placements[dimension], x.placements[dimension], x.dim() - 1
    if held.is_shard(weight.dim() - 2):
        return Plan(Replicate(), Partial(), held, Shard(last))
    if held.is_shard(weight.dim() - 1):
        return Plan(Shard(last), Shard(last), held, Partial())
    if not held.is_replicate():
        raise ValueError(
            f"a weight may be replicated, or sharded along its inputs or outputs, but this one is {held}; "
            "for sharded experts, send tokens with mxtensor.training.dispatch and multiply by weight.to_local()"
        )
    if weight.dim() == 2 and given.is_shard() and not given.is_shard(last):
        return Plan(given, given, Partial(), given)
    return Plan(Replicate(), Replicate(), held, Replicate())


def run_on_shards(layer: Callable[..., Tensor], x: Any, weight: Any, bias: Any, offsets: Any) -> Tensor:
    """`layer(x, weight, bias, offsets)` as a DTensor. A plain `x` is taken to be the same on every rank."""
    from torch.distributed.tensor import DTensor, Replicate

    mesh = weight.device_mesh
    if not is_sharded(x):
        x = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim, run_check=False)
    plans = [_plan(x, weight, dimension) for dimension in range(mesh.ndim)]
    local_x = x.redistribute(mesh, [plan.x for plan in plans])
    local_x = local_x.to_local(grad_placements=[plan.x_gradient for plan in plans])
    local_weight = weight.to_local(grad_placements=[plan.weight_gradient for plan in plans])
    local = layer(local_x, local_weight, None, offsets.full_tensor() if is_sharded(offsets) else offsets)
    out = _from_shards(local, mesh, [plan.out for plan in plans], (*x.shape[:-1], weight.shape[-2]))
    return out if bias is None else out + bias.to(out.dtype)
