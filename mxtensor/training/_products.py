"""`linear` and `grouped_mm`: every spelling, reduced to tokens times weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from mxtensor._formats import Format
from mxtensor._ops import casts, library
from mxtensor._ops.product import check_contraction, check_offsets_shape
from mxtensor._tensor import BlockScaledTensor
from mxtensor.training import _sharded
from mxtensor.training._autograd import Layer, OuterProducts, QuantizationAwareLayer, is_narrowed
from mxtensor.training._operands import matrix_maxima
from mxtensor.training._recipe import Recipe, as_recipe, format_of
from mxtensor.training._reuse import shared_casts
from mxtensor.training._watching import Seen, is_watched, show


def linear(
    x: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    recipe: str | Format | Recipe = "mxfp8",
    *,
    input: Tensor | None = None,
) -> Tensor:
    """`F.linear`, with the output and both gradients computed from quantized operands.

    Args:
        x, input: Tokens, of shape (..., in), under either name.
        weight: An ordinary, unpacked matrix of shape (out, in).
        bias: One value for each output. It is not quantized.
        recipe: How each operand is quantized: a `Recipe`, or a format.
    """
    return linear_among(_operand(x=x, input=input), _operand(weight=weight), bias, as_recipe(recipe), ())


def _operand(**spellings: Tensor | None) -> Tensor:
    given = [operand for operand in spellings.values() if operand is not None]
    if len(given) != 1:
        raise TypeError(f"the operand {' or '.join(spellings)} must be given once, not {len(given)} times")
    return given[0]


def linear_among(
    x: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe, peers: Sequence[Tensor], owner: object = None
) -> Tensor:
    """`linear`, for a weight that shares its outer scale with `peers`. A monitor knows the weight by `owner`."""
    _check_operands(x, weight)
    if x.dim() == 0 or weight.dim() != 2:
        raise RuntimeError(
            f"linear takes (..., in) and (out, in), but got shapes {tuple(x.shape)} and {tuple(weight.shape)}; "
            "for a stack of weights use grouped_mm"
        )
    check_contraction(x.shape, (weight.shape[1], weight.shape[0]))
    if bias is not None and bias.shape != weight.shape[:1]:
        raise RuntimeError(
            f"the bias must have shape ({weight.shape[0]},), one for each output, not {tuple(bias.shape)}"
        )
    return _layer(autocast(x), weight, bias, None, recipe, peers, owner, x)


def autocast(x: Tensor) -> Tensor:
    """Only tokens are narrowed: a weight is quantized from its own precision."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if device != "meta" and torch.is_autocast_enabled(device) else x


def grouped_mm(
    a: Tensor | None = None,
    b: Tensor | None = None,
    offs: Tensor | None = None,
    recipe: str | Format | Recipe = "mxfp8",
    *,
    mat_a: Tensor | None = None,
    mat_b: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`F.grouped_mm`, with the output and both gradients computed from quantized operands.

    Args:
        a, b: 2-D or 3-D, in any pairing. For experts they are (tokens, in) and (experts, in, out).
        offs: Where each group ends; None if both operands are 3-D. Groups may have any size, zero included.
            Tokens past the last offset give zeros, and get a zero gradient.
        recipe: How each operand is quantized: a `Recipe`, or a format.
        mat_a, mat_b: torch's names for `a` and `b`.
        bias: Added to the whole result, to whose shape it must broadcast. It is not quantized.
        out_dtype: Of the result; that of the tokens by default.
    """
    a = _operand(a=a, mat_a=mat_a)
    b = _operand(b=b, mat_b=mat_b)
    if out_dtype is not None:
        _check_operands(a, b)
        library.check_float(out_dtype, "a product's result")
        if (a.dim(), b.dim()) == (3, 2):
            b = widened(b, out_dtype)
        else:
            a = widened(a, out_dtype)
    out = grouped_among(a, b, offs, as_recipe(recipe), ())
    if bias is not None:
        out = (out + bias.expand_as(out)).to(out.dtype)
    return out if out_dtype is None else out.to(out_dtype)


def widened(tokens: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    """A result takes its tokens' dtype, so this keeps its sums from being rounded on their way to `out_dtype`."""
    return tokens if out_dtype is None else tokens.to(torch.promote_types(tokens.dtype, out_dtype))


def grouped_among(
    a: Tensor, b: Tensor, offs: Tensor | None, recipe: Recipe, peers: Sequence[Tensor], owner: object = None
) -> Tensor:
    """`grouped_mm`, for a stack whose matrices share their outer scales with those of `peers`."""
    _check_operands(a, b)
    dimensions = a.dim(), b.dim()
    if a.dim() not in (2, 3) or b.dim() not in (2, 3):
        raise RuntimeError(
            f"grouped_mm takes 2-D and 3-D operands, but got shapes {tuple(a.shape)} and {tuple(b.shape)}"
        )
    if (offs is None) != (dimensions == (3, 3)):
        raise RuntimeError("grouped_mm needs offs when an operand is 2-D, and takes none when both are 3-D")
    check_contraction(a.shape, b.shape)
    if offs is None:
        return _batched(a, b, recipe, peers, owner)
    if dimensions == (2, 3):
        return _experts(a, b.transpose(1, 2), offs, recipe, peers, owner)
    if dimensions == (3, 2):
        return _experts(b.t(), a, offs, recipe, peers, owner).t().contiguous()
    if recipe.quantization_aware:
        raise ValueError("two 2-D operands hold no weight for a quantization_aware recipe; use recipe='mxfp8'")
    _sharded.refuse(a, b)
    check_offsets_shape(offs)
    return OuterProducts.apply(claimed(a).t(), claimed(b), offs, recipe, _wanted(a, b))


def _experts(
    x: Tensor, stack: Tensor, offsets: Tensor, recipe: Recipe, peers: Sequence[Tensor], owner: object
) -> Tensor:
    """Autocast passes over torch's grouped product, so the result keeps the tokens' dtype, whatever it is made in."""
    if _sharded.is_sharded(x) and _sharded.is_sharded(stack):
        stack = _sharded.with_all_experts(stack)
    tokens = x.bfloat16() if is_narrowed(stack, recipe) else x
    return _layer(tokens, stack, None, offsets, recipe, peers, owner, x).to(x.dtype)


def _batched(a: Tensor, b: Tensor, recipe: Recipe, peers: Sequence[Tensor], owner: object = None) -> Tensor:
    groups, rows, depth = a.shape
    if b.shape[0] != groups:
        raise RuntimeError(
            f"3-D operands need equally many groups, but got shapes {tuple(a.shape)} and {tuple(b.shape)}"
        )
    if _sharded.splits_experts(b):
        return _sharded.run_by_expert(partial(_batched, recipe=recipe, owner=owner), a, b, peers)
    offsets = torch.arange(1, groups + 1, dtype=torch.int32, device=a.device) * rows
    out = _experts(a.reshape(groups * rows, depth), b.transpose(1, 2), offsets, recipe, peers, owner)
    return _unflatten(out, (groups, rows))


def claimed(weight: Tensor) -> Tensor:
    """The weight itself. An interceptor that sees this call learns that the weight's product is quantized already."""
    return torch.positive(input=weight)  # By keyword, unlike a model's own `+weight`.


def _check_operands(*operands: Tensor) -> None:
    for operand in operands:
        if not isinstance(operand, Tensor):
            raise TypeError(f"a product takes tensors, not {type(operand).__name__}")
        if isinstance(operand, BlockScaledTensor):
            raise TypeError("training quantizes its own operands, but this one is packed; pass its .dequantize()")
        library.check_float(operand.dtype, "an operand of a quantized product")


def _wanted(a: Tensor, b: Tensor) -> tuple[bool, bool]:
    tracking = torch.is_grad_enabled()
    return tracking and a.requires_grad, tracking and b.requires_grad


def _unflatten(out: Tensor, leading: Sequence[int]) -> Tensor:
    return out if len(leading) == 1 else out.view(*leading, out.shape[-1])


def _largest(weight: Tensor) -> Tensor:
    """The largest finite magnitude of each whole matrix, wherever its shards are."""
    if not _sharded.is_sharded(weight):
        return matrix_maxima(casts.row_maxima(weight.detach()))
    return _sharded.maximum_over_shards(_largest(weight.detach().to_local()), weight)  # type: ignore[attr-defined]


def _layer(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    offsets: Tensor | None,
    recipe: Recipe,
    peers: Sequence[Tensor] = (),
    owner: object = None,
    origin: Tensor | None = None,
) -> Tensor:
    """`origin` is `x` before autocast narrowed it, by which products know an input that they share."""
    weight = claimed(weight)
    if offsets is not None:
        check_offsets_shape(offsets, weight.shape[0])
    is_sharded, maximum = _sharded.is_sharded(weight), None
    if format_of(recipe).outer_scale == "matrix" and (peers or is_sharded):
        maximum = torch.stack([_largest(each).to(x.device) for each in (weight, *peers)]).amax(0)

    def local(x: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor | None) -> Tensor:
        function = QuantizationAwareLayer if recipe.quantization_aware else Layer
        rows = x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        shared = shared_casts(rows, x if is_sharded or origin is None else origin, weight, offsets, recipe)
        out = function.apply(rows, weight, bias, offsets, maximum, recipe, _wanted(x, weight), shared)
        if is_watched():
            show(Seen(owner, recipe, rows, weight, offsets, maximum, out))
        return _unflatten(out, x.shape[:-1])

    if is_sharded:
        return _sharded.run_on_shards(local, x, weight, bias, offsets)
    _sharded.refuse(x)
    return local(x, weight, bias, offsets)
