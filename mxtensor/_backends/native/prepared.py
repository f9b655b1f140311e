"""Turns a launcher that prepares its calls into a kernel. Preparing is the only way that it runs."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from mxtensor._backends.interface import Accepts, Kernel, Problem, Product, Repeat
from mxtensor._layouts import Packed

Prepare = Callable[[Product, Problem], Repeat]


def result_shape(p: Product) -> tuple[int, ...]:
    return *(p.a.data if isinstance(p.a, Packed) else p.a).shape[:-1], p.columns


def allocator(p: Product) -> Callable[[Any, Tensor], Tensor]:
    """Makes the result, given `a` and the weight's codes. Naming a dtype would cost a tenth of a small call."""
    shape, dtype = result_shape(p), p.epilogue.out_dtype
    if isinstance(p.a, Tensor) and p.a.dtype == dtype:
        return lambda a, data: a.new_empty(*shape)
    return lambda a, data: data.new_empty(*shape, dtype=dtype)


def run(prepare: Prepare, p: Product) -> Tensor:
    problem = p.problem()
    if 0 in (problem.rows, problem.columns, problem.groups):
        return p.b.data.new_zeros(result_shape(p), dtype=p.epilogue.out_dtype)
    offsets = None if p.offsets is None else p.offsets.contiguous()
    return prepare(p, problem)(p.a, *p.b[:3], p.epilogue.bias, offsets, p.a_global)


def kernel(
    name: str, accepts: Accepts, limits: Callable[[Problem], str | None], prepare: Prepare, **more: Any
) -> Kernel:
    def prepare_if_usual(p: Product) -> Repeat | None:
        problem = p.problem()
        is_odd = p.offsets is not None and not p.offsets.is_contiguous()
        return None if is_odd or 0 in (problem.rows, problem.columns, problem.groups) else prepare(p, problem)

    return Kernel(
        name, "product", accepts, limits, partial(run, prepare), takes_any_rank=True, prepare=prepare_if_usual, **more
    )
