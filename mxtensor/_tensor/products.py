"""Every spelling of a product, reduced to one call of the product operator."""

import math
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mxtensor import _compat
from mxtensor._backends.interface import Epilogue, Product, finish
from mxtensor._backends.selection import Explanation, explain_problem
from mxtensor._formats import FLOAT_DTYPES, FORMATS
from mxtensor._layouts import CANONICAL, Packed
from mxtensor._ops import product as op
from mxtensor._ops.library import PLAIN_TYPES, check_not_freed, have_memory
from mxtensor._tensor import views
from mxtensor._tensor.base import BlockScaledTensor, handles

aten = torch.ops.aten
_kind_code = cache(op.kind_code)


def _describe(
    x: Tensor, weight: BlockScaledTensor, across: bool, epilogue: Epilogue, offsets: Tensor | None = None
) -> Product:
    """`x` times a packed matrix or stack, contracted along the blocked axis or `across` it."""
    a: Tensor | Packed = x
    a_format = a_global = None
    if isinstance(x, BlockScaledTensor):
        a = x._packed if x.dim() == 2 and x.axis == 1 else _packed_rows(x)
    elif weight._spec.activations and not across:  # Gradients contract across, and are never quantized.
        a_format = FORMATS[weight._spec.activations]
        if weight._input_scale is not None:
            a_global = op.static_scale(weight._input_scale, math.prod(x.shape[:-1]), offsets)
    return Product(a, weight._packed, epilogue, offsets, across, a_format, a_global)


def _packed_rows(x: BlockScaledTensor) -> Tensor | Packed:
    rows, depth = math.prod(x.shape[:-1]), x.shape[-1]
    if x.axis != x.dim() - 1:
        return x.dequantize(torch.float32).reshape(rows, depth)
    parts = x._arranged(CANONICAL)._parts.map(lambda part: part.reshape(rows, part.shape[-1]))
    return Packed(*parts[:3], x.format, depth)


def _is_weight(tensor: Tensor) -> bool:
    """Whether it is packed, along one of the two dimensions that a product sees."""
    return isinstance(tensor, BlockScaledTensor) and tensor.axis >= tensor.dim() - 2


def _transposed(tensor: Any) -> Any:
    return views.transpose(tensor, -2, -1) if isinstance(tensor, BlockScaledTensor) else tensor.transpose(-2, -1)


def _weight_is_left(left: Any, right: Any) -> bool:
    if not _is_weight(left) or not _is_weight(right):
        return _is_weight(left)
    # The operator reads its right operand in either direction, and its left one only along.
    if left.axis == left.dim() - 1:
        return False
    return right.axis == right.dim() - 2 or left.numel() > right.numel()


def _result_dtype(left: Tensor, right: Tensor) -> torch.dtype:
    """A packed operand's dtype is only nominal, so a dense one decides."""
    if isinstance(left, BlockScaledTensor) and isinstance(right, BlockScaledTensor):
        return torch.promote_types(left.dtype, right.dtype)
    return right.dtype if isinstance(left, BlockScaledTensor) else left.dtype


def _dense(tensor: Tensor | None) -> Any:
    return tensor.dequantize() if isinstance(tensor, BlockScaledTensor) else tensor


def multiply(
    left: Any,
    right: Any,
    bias: Tensor | None = None,
    offsets: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`left @ right`, where `right` is a packed matrix, or a packed stack with `offsets`."""
    op.check_contraction(left.shape, right.shape)
    across = right.axis == right.dim() - 1
    epilogue = Epilogue(dtype or _result_dtype(left, right), _dense(bias), float(alpha), float(beta))
    out = op.multiply(_describe(left, right, across, epilogue, offsets))
    return out if out.dim() == left.dim() else out.view(*left.shape[:-1], right.shape[-1])


def _check_dimensions(name: str, left: Tensor, right: Tensor, expected: tuple[int, int]) -> None:
    if (left.dim(), right.dim()) != expected:
        raise RuntimeError(
            f"{name} takes operands of {expected[0]} and {expected[1]} dimensions, but got shapes "
            f"{tuple(left.shape)} and {tuple(right.shape)}; torch.matmul takes any"
        )


@handles(aten.addmm.default, aten.addmm.dtype)
def addmm(
    bias: Tensor | None, left: Tensor, right: Tensor, out_dtype: Any = None, *, beta: float = 1, alpha: float = 1
) -> Any:
    _check_dimensions("mm", left, right, (2, 2))
    if _weight_is_left(left, right):
        op.check_contraction(left.shape, right.shape)
        bias = None if bias is None else _dense(bias).expand(left.shape[0], right.shape[1]).t()
        return multiply(_transposed(right), _transposed(left), bias, None, alpha, beta, out_dtype).t().contiguous()
    return multiply(left, right, bias, None, alpha, beta, out_dtype) if _is_weight(right) else NotImplemented


@handles(aten.mm.default, aten.mm.dtype)
def mm(left: Tensor, right: Tensor, out_dtype: torch.dtype | None = None) -> Any:
    return addmm(None, left, right, out_dtype)


@handles(aten.addmv.default)
def addmv(bias: Tensor | None, matrix: Tensor, vector: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    _check_dimensions("mv", matrix, vector, (2, 1))
    if bias is None:
        return torch.mm(matrix, vector.unsqueeze(1)).squeeze(1)
    return torch.addmm(_dense(bias).unsqueeze(-1), matrix, vector.unsqueeze(1), beta=beta, alpha=alpha).squeeze(1)


@handles(aten.mv.default)
def mv(matrix: Tensor, vector: Tensor) -> Tensor:
    return addmv(None, matrix, vector)


@handles(aten.dot.default, aten.vdot.default)
def dot(left: Tensor, right: Tensor) -> Tensor:
    _check_dimensions("dot", left, right, (1, 1))
    return torch.mm(left.unsqueeze(0), right.unsqueeze(1)).reshape(())


@handles(aten.baddbmm.default, aten.baddbmm.dtype)
def baddbmm(
    bias: Tensor | None, left: Tensor, right: Any, out_dtype: Any = None, *, beta: float = 1, alpha: float = 1
) -> Any:
    _check_dimensions("bmm", left, right, (3, 3))
    op.check_contraction(left.shape, right.shape)
    batch, rows, columns = left.shape[0], left.shape[1], right.shape[2]
    if right.shape[0] != batch:
        raise RuntimeError(f"bmm needs equal batch sizes, but got shapes {tuple(left.shape)} and {tuple(right.shape)}")
    bias = None if bias is None or beta == 0 else _dense(bias).expand(batch, rows, columns)
    if _weight_is_left(left, right):
        bias = None if bias is None else _transposed(bias)
        out = baddbmm(bias, _transposed(right), _transposed(left), out_dtype, beta=beta, alpha=alpha)
        return _transposed(out).contiguous()
    if not _is_weight(right):
        return NotImplemented
    dtype = out_dtype or _result_dtype(left, right)
    sum_dtype = dtype if bias is None else torch.promote_types(dtype, torch.float32)
    if batch == 1 or (batch != 0 and right._data.stride(0) == 0):  # One weight, as matmul broadcasts it.
        out = multiply(left, views.select(right, 0, 0), alpha=alpha, dtype=sum_dtype)
    else:
        offsets = torch.arange(1, batch + 1, dtype=torch.int32, device=left.device) * rows
        out = multiply(left, right, offsets=offsets, alpha=alpha, dtype=sum_dtype)
    return out if bias is None else finish(out, Epilogue(dtype, bias, beta=beta))


@handles(aten.addbmm.default)
def addbmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    dtype = _result_dtype(left, right)
    products = baddbmm(None, left, right, torch.promote_types(dtype, torch.float32), alpha=alpha)
    if products is NotImplemented:
        return NotImplemented
    return finish(products.sum(0), Epilogue(dtype, _dense(bias) if beta else None, beta=beta))


@handles(aten.bmm.default, aten.bmm.dtype)
def bmm(left: Tensor, right: Tensor, out_dtype: torch.dtype | None = None) -> Any:
    return baddbmm(None, left, right, out_dtype)


@handles(_compat.aten_grouped_mm)
def grouped_mm(
    left: Tensor,
    right: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    dimensions = left.dim(), right.dim()
    if bias is not None:
        raise RuntimeError("grouped_mm takes no bias, as in torch; add it to the result")
    if (offs is None) != (dimensions == (3, 3)):
        raise RuntimeError("grouped_mm needs offs when an operand is 2-D, and takes none when both are 3-D")
    if dimensions == (3, 3):
        return bmm(left, right, out_dtype)
    if dimensions == (2, 3) and _is_weight(right):
        return multiply(left, right, offsets=offs, dtype=out_dtype)
    if dimensions == (3, 2) and _is_weight(left):
        return multiply(_transposed(right), _transposed(left), offsets=offs, dtype=out_dtype).t().contiguous()
    return NotImplemented


@handles("transformers::grouped_mm_fallback")
def _transformers_grouped_mm(left: Tensor, right: Tensor, offs: Tensor) -> Any:
    # transformers calls this instead of grouped_mm when it compiles a model that is not bfloat16.
    return grouped_mm(left, right, offs.int())


def _writes_to_out(operator: Any) -> None:
    @handles(operator.out)
    def with_out(*args: Any, out: Tensor, **kwargs: Any) -> Any:
        if isinstance(out, BlockScaledTensor):
            return NotImplemented
        result = operator.default(*args, **kwargs)
        return out.resize_(result.shape).copy_(result)


for _operator in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv):
    _writes_to_out(_operator)


def _autocast(x: Tensor) -> Tensor:
    device = x.device.type
    if x.dtype in FLOAT_DTYPES and torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return x.to(torch.get_autocast_dtype(device))
    return x


def _run_directly(
    x: Any, weight: Any, contracted: int, bias: Any = None, offsets: Any = None, dtype: torch.dtype | None = None
) -> Any:
    """A plain tensor times a frozen packed weight in one operator call, skipping torch's views.

    Anything less usual is left to the dispatcher, which arrives at the same operator.
    """
    if type(x) not in PLAIN_TYPES or (bias is not None and (type(bias) not in PLAIN_TYPES or bias.dim() != 1)):
        return NotImplemented
    # torch's own products have the rules for vmap and for forward-mode derivatives.
    transformed = _compat.has_functorch_transforms() or _compat.forward_ad_level() >= 0
    if transformed or not isinstance(weight, BlockScaledTensor):
        return NotImplemented
    spec, shape = weight._spec, weight.shape
    axis, dimensions, tracking = spec.axis, 2 if offsets is None else 3, torch.is_grad_enabled()
    if len(shape) != dimensions or axis < dimensions - 2 or (tracking and weight.requires_grad) or x.is_nested:
        return NotImplemented
    data, scale, outer = weight._data, weight._scale, weight._global_scale
    readable = type(data) is Tensor and have_memory(x, data, scale, outer, bias, offsets)
    if offsets is None and _compat.is_any_autocast_enabled():
        x = _autocast(x)
    needs_gradient = tracking and (x.requires_grad or (bias is not None and bias.requires_grad))
    negated = x.is_neg() or (bias is not None and bias.is_neg())
    dispatched = needs_gradient or _compat.is_observed() or not readable or negated
    run = op.product if dispatched else op.run  # The dispatcher would double a small product's time.
    across = axis != contracted
    a_global = None
    if weight._input_scale is not None and spec.activations and not across:
        a_global = op.static_scale(weight._input_scale, math.prod(x.shape[:-1]), offsets)
    # As `arguments_of` gives them, without its records.
    kind = _kind_code(spec.format, spec.layout, None if across else spec.activations, across)
    length = None if not across and x.ndim and x.shape[-1] == shape[axis] else data.new_empty((shape[axis], 0))
    return run(x, None, a_global, data, scale, outer, offsets, length, kind, dtype or x.dtype, bias, 1.0, 1.0)


@handles(F.linear)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, **others: Any) -> Any:
    if others:
        return NotImplemented
    out = _run_directly(input, weight, 1, bias)
    if out is NotImplemented and bias is not None and bias.dim() == 1 and input.dim() > 2 and weight.dim() == 2:
        if type(input) in PLAIN_TYPES or isinstance(input, BlockScaledTensor):  # torch might narrow before the bias.
            check_not_freed(input)
            return F.linear(input.flatten(0, -2), weight, bias).unflatten(0, input.shape[:-1])
    return out


@handles(torch.matmul, Tensor.matmul, Tensor.__matmul__)
def matmul(input: Tensor, other: Tensor, **others: Any) -> Any:
    return NotImplemented if others else _run_directly(input, other, 0)


@handles(_compat.grouped_mm)
def _grouped_mm_function(input: Tensor, mat2: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    if type(offs) not in PLAIN_TYPES or bias is not None or input.dim() != 2:
        return NotImplemented
    return _run_directly(input, mat2, 1, offsets=offs, dtype=out_dtype)


def explain(x: Tensor, weight: Tensor) -> Explanation:
    """Which kernel multiplies `x` by `weight`, and why no other does.

    Args:
        x: The input. The product runs along the weight's blocked axis, or across it if only that matches `x`.
        weight: A packed matrix, or a stack of experts.
    """
    if not isinstance(weight, BlockScaledTensor) or weight.dim() not in (2, 3) or not _is_weight(weight):
        raise TypeError("explain takes an input and then a packed matrix or stack of matrices, from mxtensor.quantize")
    across = x.shape[-1] != weight.shape[weight.axis]
    offsets = None if weight.dim() == 2 else torch.zeros(len(weight), dtype=torch.int32, device=x.device)
    p = _describe(x, weight, across, Epilogue(x.dtype), offsets)
    return explain_problem(op.checked(op.arguments_of(p)).problem())
