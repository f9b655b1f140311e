"""The one global scale that a set of fused layers needs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from mxtensor._backends.reference import global_scale_for
from mxtensor._formats import E4M3
from mxtensor._layouts import CANONICAL
from mxtensor._model.weights import Weight
from mxtensor._ops import casts
from mxtensor._tensor import BlockScaledTensor

SPARE_RANGE = 16  # A packed weight keeps a global scale that is up to this many times larger than it needs.


def shared_global_scale(tensors: Sequence[Tensor], rule: str | None = None) -> Tensor | None:
    """One for each matrix that covers all these tensors, of which some may be packed already."""
    tensors = [tensor.detach() for tensor in tensors if tensor.numel() and not tensor.is_meta]
    packed = [tensor for tensor in tensors if isinstance(tensor, BlockScaledTensor)]
    maxima = [_per_matrix(casts.row_maxima(tensor)) for tensor in tensors if not isinstance(tensor, BlockScaledTensor)]
    return covering_scale(maxima, packed, rule) if tensors else None


def covering_scale(maxima: Sequence[Tensor], packed: Sequence[BlockScaledTensor], rule: str | None) -> Tensor:
    """The global scale for new values up to `maxima`, and for weights that are `packed` already.

    Theirs changes only by a power of two, so that they need no rounding again, and only if it is far from fitting.
    """
    if not packed:
        return global_scale_for(_largest(maxima), rule)
    base = _largest([_per_matrix(q._global_scale) for q in packed])  # type: ignore[arg-type]
    if not maxima:
        return base
    in_use = _largest([_per_matrix(_block_scales(q)) for q in packed]) / E4M3.max
    needed = global_scale_for(_largest(maxima), rule).double() / base
    factor = torch.maximum(needed, (in_use * SPARE_RANGE).clamp(max=1)).log2().ceil().exp2()
    return torch.where(_largest(maxima) > 0, (base * factor).float(), base)


def _per_matrix(values: Tensor) -> Tensor:
    return values.amax((-2, -1), keepdim=True).cpu()


def _largest(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(tensors)).amax(0)


def _block_scales(q: BlockScaledTensor) -> Tensor:
    return q._arranged(CANONICAL)._scale.view(E4M3.dtype).float()


def with_global_scale(q: BlockScaledTensor, scale: Tensor) -> BlockScaledTensor:
    """The same values under another global scale, or `q` itself if its block scales cannot follow exactly."""
    if q._global_scale is None or not q.numel() or q.is_meta:
        return q
    new = scale.to(q.device).expand_as(q._global_scale).contiguous()
    ratio = q._global_scale.double() / new
    if (ratio == 1).all() or (torch.frexp(ratio).mantissa != 0.5).any():
        return q
    wanted = _block_scales(q) * ratio.float()
    codes = wanted.to(E4M3.dtype)
    if not torch.equal(codes.float(), wanted):
        return q
    return q._replace(q._parts._replace(scale=codes.view(torch.uint8), global_scale=new), layout=CANONICAL)


def is_two_level(tensor: Tensor) -> bool:
    """Whether it is a packed matrix, or a stack of them, with global scales."""
    return isinstance(tensor, BlockScaledTensor) and tensor.format.has_global_scale and tensor.axis >= tensor.dim() - 2


def move_to_global_scale(weights: Iterable[Weight], scale: Tensor) -> None:
    for weight in weights:
        if isinstance(weight.tensor, BlockScaledTensor):
            old = weight.tensor.detach()
            if (new := with_global_scale(old, scale)) is not old:  # type: ignore[arg-type]
                weight.replace(new)
