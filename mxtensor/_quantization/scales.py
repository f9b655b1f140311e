"""The arithmetic of a global scale that several weights share."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mxtensor._backends.reference import global_scale_for
from mxtensor._formats import E4M3, Format
from mxtensor._layouts import CANONICAL
from mxtensor._model.fused import fused_sets
from mxtensor._model.places import NUMBER
from mxtensor._ops import casts
from mxtensor._tensor import BlockScaledTensor

SPARE_RANGE = 16  # A packed weight keeps a global scale that is up to this many times larger than it needs.


def has_matrix_scales(format: Format | None, shape: Sequence[int], axis: int) -> bool:
    """Whether such a weight is a matrix, or a stack of them, with a global scale for each."""
    return format is not None and format.outer_scale == "matrix" and axis >= len(shape) - 2 >= 0 and all(shape)


def matrix_maxima(pieces: Iterable[Tensor]) -> Tensor:
    """Each matrix's largest finite magnitude, from runs of a weight's first dimension."""
    return _per_matrix(torch.cat([casts.row_maxima(piece.detach()) for piece in pieces]))


def covering_scale(
    maxima: Sequence[Tensor], packed: Sequence[BlockScaledTensor], format: Format, rule: str | None
) -> Tensor | None:
    """The global scale for new values up to `maxima`, and for weights that are `packed` already.

    Theirs changes only by a power of two, so that they need no rounding again, and only if it is far from fitting.
    """
    maxima = [largest for largest in maxima if not largest.is_meta]
    packed = [q for q in packed if not q.is_meta]
    if not packed:
        return global_scale_for(_largest(maxima), rule, format) if maxima else None
    base = _largest([_per_matrix(q._global_scale) for q in packed])  # type: ignore[arg-type]
    if not maxima:
        return base
    in_use = _largest([_per_matrix(_inner_values(q).abs()) for q in packed]) / E4M3.max
    needed = global_scale_for(_largest(maxima), rule, format).double() / base
    factor = torch.maximum(needed, (in_use * SPARE_RANGE).clamp(max=1)).log2().ceil().exp2()
    return torch.where(_largest(maxima) > 0, (base * factor).float(), base)


def _per_matrix(values: Tensor) -> Tensor:
    return values.amax((-2, -1), keepdim=True)


def _largest(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack([tensor.cpu() for tensor in tensors]).amax(0)


def _inner_part(q: BlockScaledTensor) -> str:
    """The E4M3 codes that the global scale multiplies: the block scales, or where there are none the elements."""
    return "scale" if q.format.scale.bits else "data"


def _inner_values(q: BlockScaledTensor) -> Tensor:
    return getattr(q._arranged(CANONICAL)._parts, _inner_part(q)).view(E4M3.dtype).float()


def with_global_scale(q: BlockScaledTensor, scale: Tensor | None) -> BlockScaledTensor:
    """The same values under another global scale, or `q` itself if its codes cannot follow exactly."""
    if q._global_scale is None or scale is None or q.is_meta:
        return q
    new = scale.to(q.device).expand_as(q._global_scale).contiguous()
    ratio = q._global_scale.double() / new
    if (ratio == 1).all() or (torch.frexp(ratio).mantissa != 0.5).any():
        return q
    wanted = _inner_values(q) * ratio.float()
    codes = wanted.to(E4M3.dtype)
    if not torch.equal(codes.float(), wanted):
        return q
    parts = {_inner_part(q): codes.view(torch.uint8), "global_scale": new}
    return q._replace(q._parts._replace(**parts), layout=CANONICAL)


def served_scales(q: BlockScaledTensor) -> list[Any]:
    """The global and the input scale that a server would keep for each matrix, as JSON."""
    shared = q._global_scale if has_matrix_scales(q.format, q.shape, q.axis) else None
    static = q._input_scale if q.numel() and q.dim() > 1 else None
    return [None if part is None else _per_matrix(part).flatten().tolist() for part in (shared, static)]


def unshared_notes(scales: Mapping[str, Sequence[Any]]) -> list[str]:
    """What an export says of fused layers that share no scale, given the `served_scales` of its packed weights."""
    alike: dict[str, list[str]] = {}  # A large model has thousands of such sets, so each kind gets one note.
    for members in fused_sets(scales):
        if any(len({str(one) for one in kind if one}) > 1 for kind in zip(*map(scales.get, members), strict=True)):
            names = " and ".join(members)
            alike.setdefault(NUMBER.sub("*", names), []).append(names)
    subjects = [first + (f", like {len(rest)} more such sets," if rest else "") for first, *rest in alike.values()]
    return [
        f"{subject} have different global scales, which were kept; servers that fuse them assume one, "
        "so for those quantize again from the original model"
        for subject in subjects
    ]
