"""Finds a model's products with its weights, however they are spelled.

A call becomes a `Product`, whose operands are traced to weights in one of two ways. `Followed` goes by identity, which
packed weights have too. `Located` goes by address, which also finds views that were made out of sight.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mxtensor._model.families import GROUPED_CALL

LINEAR = {"input": "left", "weight": "right", "bias": "addend"}
FACTORS = {"out_dtype": "out_dtype", "beta": "beta", "alpha": "alpha"}
GROUPING = {"offs": "offsets", "bias": "addend", "out_dtype": "out_dtype"}
# The parameters of each function or operator in order, with their fields in `Product`. It goes by name, since eager
# mode and torch.compile present different objects for one call. Among operators, einsum arrives as bmm.
SPELLINGS = {
    "matmul": {"input": "left", "other": "right"},
    "__matmul__": {"input": "left", "other": "right"},
    "mm": {"input": "left", "mat2": "right", "out_dtype": "out_dtype"},
    "bmm": {"input": "left", "mat2": "right", "out_dtype": "out_dtype"},
    "linear": LINEAR,
    "addmm": {"input": "addend", "mat1": "left", "mat2": "right", **FACTORS},
    "baddbmm": {"input": "addend", "batch1": "left", "batch2": "right", **FACTORS},
    "grouped_mm": {"mat_a": "left", "mat_b": "right", **GROUPING},
    "_grouped_mm": {"input": "left", "mat2": "right", **GROUPING},
    "grouped_mm_fallback": {"input": "left", "weight": "right", "offs": "offsets"},  # transformers' own operator.
}
# Only training, which sees calls rather than operators, takes these.
MORE_SPELLINGS = {
    "__rmatmul__": {"input": "right", "other": "left"},
    "linalg_matmul": SPELLINGS["matmul"],
    "mv": {"input": "left", "vec": "right"},
    "addmv": {"input": "addend", "mat": "left", "vec": "right", **FACTORS},
    "addbmm": SPELLINGS["baddbmm"],
}
# What a forward pass may do to a weight on its way to a product.
VIEWS = frozenset(
    "__get__ __getitem__ bfloat16 chunk clone contiguous flatten float half index_select movedim mT narrow permute "
    "reshape select split squeeze swapaxes t T to transpose type_as unbind unflatten unsqueeze view view_as".split()
)


class Product(NamedTuple):
    """`beta * addend + alpha * left @ right`, in groups that end at `offsets` if there are any."""

    is_grouped: bool
    is_linear: bool  # Then `right` is (out, in).
    left: Tensor
    right: Tensor
    offsets: Tensor | None = None
    addend: Tensor | None = None
    out_dtype: torch.dtype | None = None
    beta: Any = 1
    alpha: Any = 1
    out: Tensor | None = None  # Where the result is written.
    sums_batches: bool = False

    def sides(self) -> list[tuple[Tensor, bool]]:
        """The operands that could be a weight, likeliest first, each with whether it is the left one."""
        if self.is_linear:
            return [(self.right, False)] if self.right.dim() == 2 else []
        return [side for side in ((self.right, False), (self.left, True)) if side[0].dim() >= 2]

    def oriented(self, weight_is_left: bool) -> tuple[Tensor, Tensor]:
        """Inputs of (..., in), and the weight as (..., out, in). A left weight so gives the transposed result."""
        if weight_is_left:
            return transposed(self.right) if self.right.dim() > 1 else self.right, self.left
        return self.left, self.right if self.is_linear else transposed(self.right)


def transposed(tensor: Tensor) -> Tensor:
    return tensor.transpose(-2, -1)


def product_of(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Product | None:
    """The product that a call of this name makes, unless it is none or has other arguments."""
    is_in_place = name in ("addmm_", "addmv_", "addbmm_", "baddbmm_")
    name = name[:-1] if is_in_place else name
    fields = SPELLINGS.get(name) or MORE_SPELLINGS.get(name)
    if fields is None or len(args) > len(fields) or any(key not in fields and key != "out" for key in kwargs):
        return None
    given = dict(zip(fields.values(), args, strict=False))
    given.update({fields.get(key, key): value for key, value in kwargs.items()})
    if is_in_place:
        given["out"] = given.get("addend")
    if not all(isinstance(given.get(side), Tensor) for side in ("left", "right")):
        return None
    return Product("offs" in fields, name == "linear", **given, sums_batches=name == "addbmm")


def product_of_operator(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Product | None:
    """Of other libraries' operators, those named after `grouped_mm` are taken to start with its arguments."""
    if "grouped_mm" in operator.__name__:
        return product_of("_grouped_mm", args[:3], {"offs": kwargs["offs"]} if "offs" in kwargs else {})
    name = operator.__name__.partition(".")[0]
    is_known = operator.namespace == "aten" and name in SPELLINGS and "out" not in kwargs
    return product_of(name, args, kwargs) if is_known else None


class Followed:
    """Weights, each with an owner, and the views and casts that are made of them."""

    def __init__(self, weights: list[tuple[Tensor, Any]]) -> None:
        self.known = weights

    def owner(self, operand: object) -> Any:
        for tensor, owner in self.known:
            if tensor is operand:
                return owner
        return None

    def follow(self, name: str, args: Sequence[Any], result: Any) -> None:
        """Notes a call that has been made."""
        if name in VIEWS and args and isinstance(args[0], Tensor) and (owner := self.owner(args[0])) is not None:
            views = result if isinstance(result, (tuple, list)) else (result,)
            self.known += [(view, owner) for view in views if isinstance(view, Tensor)]


class Located(NamedTuple):
    """Memory that holds a weight, or a gathered copy of some of its experts."""

    name: str
    tensor: Tensor
    axis: int
    experts: Tensor | None = None

    def offset_of(self, weight: Tensor) -> int | None:
        """Where an oriented operand starts in it, if that is a view of it with the same inputs."""
        tensor = self.tensor
        offset = (weight.data_ptr() - tensor.data_ptr()) // tensor.element_size()
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        same_inputs = (weight.shape[-1], weight.stride(-1)) == (tensor.shape[self.axis], tensor.stride(self.axis))
        return offset if weight.device == tensor.device and 0 <= offset <= last and same_inputs else None


def calls_grouped_mm(module: nn.Module) -> bool:
    """Whether a method of its class names such a function."""
    members = [member for base in type(module).__mro__ for member in vars(base).values()]
    functions = filter(inspect.isfunction, (inspect.unwrap(member) for member in members if inspect.isfunction(member)))
    return any(GROUPED_CALL.search(name) for function in functions for name in names_in(function.__code__))


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
