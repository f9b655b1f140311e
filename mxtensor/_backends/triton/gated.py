"""Works out a tile of a `Gated` in registers, for the dual cast."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from mxtensor._backends.nonlinearity import Activation
from mxtensor._backends.training import Gated, Part
from mxtensor._backends.triton.elements import narrow, widen
from mxtensor._backends.triton.tiles import Strided, addresses, strided


def gated_arguments(gated: Gated | None) -> tuple[Any, ...]:
    """The cast kernel's last arguments."""
    if gated is None:
        return (None,) * 6
    _, activation, slope, limit = gated.nonlinearity
    return strided(gated.up), strided(gated.grad), slope, limit, Part(gated.part).name, Activation(activation).name


@triton.jit
def rounded(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return widen(narrow(values, DTYPE))


@triton.jit
def swish(x: tl.tensor, inner: tl.tensor, rate: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """x * sigmoid(inner) and its derivative, where `rate` is that of `inner`."""
    share = 1 / (1 + tl.exp(-inner))
    return x * share, share * (1 + x * rate * (1 - share))


@triton.jit
def activate(
    x: tl.tensor, grad: tl.tensor, slope: tl.tensor, limit: tl.tensor, ACTIVATION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The activated values, and the gradient of `x` from theirs. The compiler drops the one that is not used."""
    if ACTIVATION == "SILU":
        values, rate = swish(x, x, 1.0)
        grad *= rate
    elif ACTIVATION == "GELU":
        below = 0.5 + 0.5 * tl.erf(x * 0.70710678)
        values = x * below
        grad *= below + x * 0.39894228 * tl.exp(-0.5 * x * x)
    elif ACTIVATION == "GELU_TANH":
        values, rate = swish(x, 1.59576912 * x * (1 + 0.044715 * x * x), 1.59576912 * (1 + 0.134145 * x * x))
        grad *= rate
    elif ACTIVATION == "RELU":
        values = tl.where(x < 0, 0.0, x)
        grad = tl.where(x <= 0, 0.0, grad)
    elif ACTIVATION == "RELU_SQUARED":
        values = tl.where(x < 0, 0.0, x * x)
        grad = tl.where(x <= 0, 0.0, grad * (2 * x))
    elif ACTIVATION == "CLAMPED_SWIGLU":
        clamped = tl.where(x > limit, limit, x)
        values, rate = swish(clamped, slope * clamped, slope)
        grad = tl.where(x <= limit, grad * rate, 0.0)
    else:
        values = x
    return values, grad


@triton.jit
def gated_tile(
    gate: Strided,
    up: Strided,
    grad: Strided,
    slope: tl.tensor,
    limit: tl.tensor,
    first_row: tl.tensor,
    rows_left: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    PART: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """What `load_tile` would give if the values were stored. Its rows are dealt to threads in the same way."""
    DTYPE: tl.constexpr = gate.pointer.dtype.element_ty
    places = tl.arange(0, ROWS)[:, None]
    rows = places % (ROWS // RUN) * RUN + places // (ROWS // RUN)
    columns = start + tl.arange(0, WIDTH)[None, :]
    mask = (rows < rows_left) & (columns < length)
    if PART == "GRADIENTS":
        is_up = columns >= length // 2
        columns = tl.where(is_up, columns - length // 2, columns)
    gates = widen(tl.load(addresses(gate, 0, first_row + rows, columns), mask, other=0.0))
    ups = widen(tl.load(addresses(up, 0, first_row + rows, columns), mask, other=0.0))
    grads = ups if grad is None else widen(tl.load(addresses(grad, 0, first_row + rows, columns), mask, other=0.0))
    factors = ups
    if ACTIVATION == "CLAMPED_SWIGLU":
        factors = rounded(tl.where(ups < -limit, -limit, tl.where(ups > limit, limit, ups)) + 1, DTYPE)
    activated, to_gate = activate(gates, rounded(grads * factors, DTYPE), slope, limit, ACTIVATION)
    to_up = rounded(activated, DTYPE) * grads
    if ACTIVATION == "CLAMPED_SWIGLU":
        to_up = tl.where(tl.abs(ups) <= limit, to_up, 0.0)
    if PART == "VALUES":
        values = rounded(activated, DTYPE) * factors
    elif PART == "GRADIENTS":
        values = tl.where(is_up, to_up, to_gate)
    else:
        values = to_up if PART == "UP_GRADIENT" else to_gate
    values = narrow(tl.where(mask, values, 0.0), DTYPE)
    return tl.reshape(tl.permute(tl.reshape(values, (RUN, ROWS // RUN, WIDTH)), (1, 0, 2)), (ROWS, WIDTH))
