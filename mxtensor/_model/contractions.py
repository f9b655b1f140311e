"""The spellings of a product that torch takes apart before any operator runs: einsum, tensordot and their kind.

Each is a `Contraction`, which names every axis by a letter, and which comes down to one product of matrices.
"""

import math
from collections.abc import Mapping, Sequence
from string import ascii_letters
from typing import Any, NamedTuple

from torch import Tensor


class Contraction(NamedTuple):
    """An einsum, with no ellipsis and an explicit result."""

    operands: tuple[Tensor, ...]
    terms: tuple[str, ...]
    result: str

    @property
    def equation(self) -> str:
        return f"{','.join(self.terms)}->{self.result}"

    def first_pair(self, index: int) -> tuple["Contraction", list[int]]:
        """The product of one operand with the other that it has most in common with, and the operands left over."""
        sizes = dict(zip(self.terms[index], self.operands[index].shape, strict=True))
        others = [other for other in range(len(self.terms)) if other != index]
        shared = [math.prod([sizes.get(label, 1) for label in self.terms[other]]) for other in others]
        partner = others.pop(shared.index(max(shared)))
        needed = self.result + "".join([self.terms[other] for other in others])
        kept = "".join([label for label in dict.fromkeys(self.terms[partner] + self.terms[index]) if label in needed])
        operands = self.operands[partner], self.operands[index]
        return Contraction(operands, (self.terms[partner], self.terms[index]), kept), others


class Matrices(NamedTuple):
    """`left @ right`, of two matrices or two stacks, and how to make the contraction's result of that."""

    left: Tensor
    right: Tensor
    labels: str
    shape: list[int]
    result: str

    def restored(self, product: Tensor) -> Tensor:
        out = product.reshape(self.shape)
        summed = [axis for axis, label in enumerate(self.labels) if label not in self.result]
        if summed:
            out = out.sum(summed, dtype=out.dtype)
        kept = [label for label in self.labels if label in self.result]
        return out.permute([kept.index(label) for label in self.result]).contiguous()


def as_matrices(pair: Contraction, apart: str = "") -> Matrices | None:
    """The labels in `apart` count the matrices of a stack, whether or not they need to. None if nothing is summed."""
    left, left_labels = _without_broadcast(pair, 0)
    right, right_labels = _without_broadcast(pair, 1)
    sizes = dict(zip(left_labels + right_labels, (*left.shape, *right.shape), strict=True))
    shared = [label for label in right_labels if label in left_labels]
    stacked = [label for label in sizes if label in apart or (label in shared and label in pair.result)]
    summed = [label for label in shared if label not in stacked]
    if not summed or any(left.shape[left_labels.index(label)] != sizes[label] for label in shared):
        return None
    rows = [label for label in left_labels if label not in stacked + summed]
    columns = [label for label in right_labels if label not in stacked + summed]
    batch = [stacked] if stacked else []
    left = _merged(left, left_labels, [*batch, rows, summed], sizes)
    right = _merged(right, right_labels, [*batch, summed, columns], sizes)
    labels = "".join(stacked + rows + columns)
    return Matrices(left, right, labels, [sizes[label] for label in labels], pair.result)


def _without_broadcast(pair: Contraction, index: int) -> tuple[Tensor, str]:
    """An operand and its labels, less the axes of length one that the other operand has longer."""
    operand, term = pair.operands[index], pair.terms[index]
    other = dict(zip(pair.terms[1 - index], pair.operands[1 - index].shape, strict=True))
    axes = [axis for axis, label in enumerate(term) if label in other and operand.shape[axis] == 1 != other[label]]
    if not axes:
        return operand, term
    return operand.squeeze(axes), "".join([label for axis, label in enumerate(term) if axis not in axes])


def _merged(operand: Tensor, term: str, axes: list[list[str]], sizes: Mapping[str, int]) -> Tensor:
    """One axis for each list of labels. The operand is repeated along a label that it lacks."""
    order = [label for labels in axes for label in labels]
    for label in order:
        if label not in term:
            operand = operand.expand(sizes[label], *operand.shape)
            term = label + term
    shape = [math.prod([sizes[label] for label in labels]) for labels in axes]
    return operand.permute([term.index(label) for label in order]).reshape(shape)


def of_matmul(left: Tensor, right: Tensor) -> Contraction:
    batch = ascii_letters[: max(left.dim(), right.dim(), 2) - 2]
    left_term = (batch + "XY")[-left.dim() :]
    right_term = (batch + "YZ")[-right.dim() :] if right.dim() > 1 else "Y"
    result = batch + ("X" if left.dim() > 1 else "") + ("Z" if right.dim() > 1 else "")
    return Contraction((left, right), (left_term, right_term), result)


def contraction_of(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Contraction | None:
    """None for any other call, and for arguments that torch will refuse."""
    if name == "einsum" and len(args) > 1 and isinstance(args[0], str):
        operands = args[1] if isinstance(args[1], (list, tuple)) else args[1:]
        return _of_einsum(args[0].replace(" ", ""), tuple(operands))
    if name not in ("tensordot", "inner") or kwargs.get("out") is not None:
        return None
    given = [*args, *(kwargs[key] for key in ("a", "input", "b", "other", "dims") if key in kwargs)]
    if len(given) < 2 or not isinstance(given[0], Tensor) or not isinstance(given[1], Tensor):
        return None
    return _of_tensordot(given[0], given[1], ([-1], [-1]) if name == "inner" else (*given[2:], 2)[0])


def _of_tensordot(left: Tensor, right: Tensor, dims: Any) -> Contraction | None:
    if isinstance(dims, Tensor):
        dims = int(dims) if dims.numel() == 1 else dims.tolist()
    left_axes, right_axes = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    in_range = [
        -operand.dim() <= axis < operand.dim()
        for operand, axes in ((left, left_axes), (right, right_axes))
        for axis in axes
    ]
    if len(left_axes) != len(right_axes) or not all(in_range):
        return None
    left_term = ascii_letters[: left.dim()]
    right_labels = list(ascii_letters[left.dim() : left.dim() + right.dim()])
    for left_axis, right_axis in zip(left_axes, right_axes, strict=True):
        right_labels[right_axis] = left_term[left_axis]
    right_term = "".join(right_labels)
    return _checked((left, right), [left_term, right_term], "".join(_lone_labels(left_term + right_term)))


def _of_einsum(equation: str, operands: tuple[Tensor, ...]) -> Contraction | None:
    inputs, arrow, result = equation.partition("->")
    terms = inputs.split(",")
    if len(terms) != len(operands) or len(terms) < 2:
        return None
    hidden = [each.dim() - len(term) + 3 if "..." in term else 0 for term, each in zip(terms, operands, strict=True)]
    spare = "".join([label for label in ascii_letters if label not in equation])[: max(hidden)]
    if not arrow:
        result = "..." + "".join(sorted(_lone_labels(inputs)))
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden, strict=True)]
    return _checked(operands, terms, result.replace("...", spare))


def _lone_labels(labels: str) -> list[str]:
    return [label for label in labels if label in ascii_letters and labels.count(label) == 1]


def _checked(operands: tuple[Tensor, ...], terms: list[str], result: str) -> Contraction | None:
    """A repeated label takes a diagonal, which is no product of matrices."""
    fits = all(len(term) == operand.dim() for term, operand in zip(terms, operands, strict=True))
    is_plain = all(len(_lone_labels(term)) == len(term) for term in (*terms, result))
    is_known = all(label in "".join(terms) for label in result)
    return Contraction(operands, tuple(terms), result) if fits and is_plain and is_known else None
