"""Runs a call of torch's as a quantized product, once it is known which operand is the weight."""

from typing import Any, Protocol

from torch import Tensor

from mxtensor._model.contractions import Contraction, Matrices, as_matrices, of_matmul
from mxtensor._model.products import Product, transposed
from mxtensor.training._products import autocast, widened


class Multiplier(Protocol):
    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, /) -> Tensor: ...

    def grouped_mm(self, a: Tensor, b: Tensor, offs: Tensor | None = None, /) -> Tensor: ...


def flattened(
    call: Product | Contraction, weight_is_left: bool, by_matrix: bool
) -> tuple[Product, Matrices | None] | None:
    """The call as a product with a matrix, or of two stacks, with what restores its result; None if it is not one.

    With `by_matrix`, no two matrices of a stacked weight are merged, so that each keeps an outer scale of its own.
    """
    if isinstance(call, Product):
        weight = call.left if weight_is_left else call.right
        if weight.dim() < 2 or (call.is_linear and weight.dim() > 2) or 0 in (call.left.dim(), call.right.dim()):
            return None
        is_batched = call.left.dim() == call.right.dim() == 3 and call.left.shape[0] == call.right.shape[0]
        if not call.sums_batches and (call.is_grouped or weight.dim() == 2 or is_batched):
            return call, None
        pair = of_matmul(call.left, call.right)
        if call.sums_batches:
            pair = Contraction(pair.operands, pair.terms, pair.result[1:])
    else:
        pair = call
    matrices = as_matrices(pair, pair.terms[0 if weight_is_left else 1][:-2] if by_matrix else "")
    return None if matrices is None else (Product(False, False, matrices.left, matrices.right), matrices)


def evaluated(
    call: Product | Contraction, flat: tuple[Product, Matrices | None], multiplier: Multiplier, weight_is_left: bool
) -> Tensor:
    product, matrices = flat
    inputs, weight = product.oriented(weight_is_left)
    whole = call if isinstance(call, Product) else product
    inputs = widened(inputs, whole.out_dtype)
    addend = whole.addend
    if product.is_grouped:
        out = multiplier.grouped_mm(inputs, transposed(weight), product.offsets)
    elif weight.dim() == 3:
        out = multiplier.grouped_mm(autocast(inputs), transposed(weight))
    elif matrices is None and not weight_is_left and _has_bias(product, weight):
        out = multiplier.linear(inputs, weight, addend)
        addend = None
    else:
        out = multiplier.linear(inputs, weight)
    if weight_is_left and out.dim() > 1:
        out = transposed(out).contiguous()
    return _finished(out if matrices is None else matrices.restored(out), whole, addend)


def _has_bias(product: Product, weight: Tensor) -> bool:
    is_unscaled = product.beta == 1 and product.alpha == 1
    return product.addend is not None and product.addend.shape == weight.shape[:1] and is_unscaled


def _finished(out: Tensor, product: Product, addend: Any) -> Tensor:
    dtype = product.out_dtype or out.dtype
    if addend is not None:
        out = out * product.alpha if product.beta == 0 else out * product.alpha + addend * product.beta
    if product.out is None:
        return out.to(dtype)
    return (product.out if product.out.shape == out.shape else product.out.resize_(out.shape)).copy_(out)
