"""What training's kernels are handed.

    dual_cast(DualCast) -> (row data, row scales, column data, column scales)
    gated_cast(DualCast) -> the same, of values that its `gated` describes
    outer_product(OuterProduct) -> Tensor
    row_hashes(x) -> int32 (..., rows), a hash of each row's bits in a float32 or bfloat16 matrix or stack

Packed columns are the canonical form of the transposed matrix. Where rows are grouped, blocks start
afresh with each group: its codes follow the previous group's, padded with zeros to a multiple of
`align` values, and its scales follow the previous group's scales. The room is sized for the worst
offsets, so that nobody has to read them, and what is left over holds zeros.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from mxtensor._backends.interface import Accepts, Device, Problem, cast_problem, describe_device
from mxtensor._backends.nonlinearity import Activation, Nonlinearity
from mxtensor._formats import MXFP4, MXFP8, MXFP8_E5M2, NVFP4, Format
from mxtensor._layouts import Packed, empty_parts

TRAINED = Accepts((MXFP8, MXFP8_E5M2, MXFP4, NVFP4))
GATED = Accepts(tuple(format for format in TRAINED.formats if not format.has_outer_scale))
TRAINING_RULES = ("floor", "rceil", "even", "ceil")
HADAMARD_SIZE = 16
HADAMARD_SIGNS = 0x9D38  # Bit i negates input i. One vector serves all layers, as in NVIDIA's recipe.
HADAMARD_GAIN = 4  # The most by which the orthonormal transform can raise the largest magnitude.
PLACE_FACTOR = 0x9E3779B1  # Times a value's column, it is mixed into that value's hash.

Parts = tuple[Tensor, Tensor, Tensor, Tensor]


def group_alignment(format: Format, device: Device) -> int:
    """Half a block wastes less memory, but the vendor's grouped kernel needs whole ones."""
    return format.block if device.is_sm100_family else HADAMARD_SIZE


def grouped_room(format: Format, tokens: int, groups: int, align: int) -> tuple[int, int]:
    """The bytes of codes, and of scales, in one grouped column. Its last block can always be read whole."""
    values = (tokens + groups * (align - 1)) // align * align + format.block - align
    return values * format.element.bits // 8, (tokens + groups * (format.block - 1)) // format.block


class Part(IntEnum):
    """Which matrix a `Gated` stands for."""

    VALUES = 0  # activation(gate) * up
    GATE_GRADIENT = 1
    UP_GRADIENT = 2
    GRADIENTS = 3  # Those two, side by side.


class Gated(NamedTuple):
    """A gated activation's result, or its operands' gradients, not yet worked out. The matrices are alike in shape."""

    gate: Tensor
    up: Tensor
    grad: Tensor | None  # Of the result; None for `Part.VALUES`.
    part: int
    nonlinearity: Nonlinearity  # Its `gating` has been applied.

    @property
    def first(self) -> int:
        """Where it starts among the columns of both gradients."""
        return self.gate.shape[1] if self.part == Part.UP_GRADIENT else 0

    def stand_in(self) -> Tensor:
        """A tensor with its shape, dtype and device, and no memory of its own."""
        rows, width = self.gate.shape
        return self.gate.as_strided((rows, 2 * width if self.part == Part.GRADIENTS else width), (0, 0))

    def values(self) -> Tensor:
        """Each step rounds to the dtype where torch's own does, except inside the activation."""
        gate, up, grad, part, nonlinearity = self
        if part == Part.GRADIENTS:
            halves = [Gated(gate, up, grad, half, nonlinearity) for half in (Part.GATE_GRADIENT, Part.UP_GRADIENT)]
            return torch.cat([half.values() for half in halves], 1)
        wide = gate.float() if nonlinearity.activation == Activation.CLAMPED_SWIGLU else gate
        if grad is None:
            return nonlinearity.activated(wide).to(gate.dtype) * nonlinearity.factor(up)
        if part == Part.UP_GRADIENT:
            return nonlinearity.through_factor(up, grad * nonlinearity.activated(wide).to(gate.dtype))
        return nonlinearity.through_activation(wide, (grad * nonlinearity.factor(up)).to(wide.dtype)).to(gate.dtype)


class DualCast(NamedTuple):
    """Packs a matrix or a stack `by_row`, `by_column`, or both. With `offsets`, a matrix's rows are grouped."""

    x: Tensor
    offsets: Tensor | None
    row_global: Tensor | None  # The outer scales, if the format has them: float32 (..., rows, 1).
    column_global: Tensor | None  # float32 (groups, 1, 1), with one group for a plain matrix.
    seeds: Tensor | None  # int32 (2,), for rows and for columns. Without them, values round to nearest.
    format: Format
    rule: str
    by_row: bool
    by_column: bool
    square: bool  # A square of blocks shares one scale, so that both outputs hold the same values.
    hadamard: bool  # Columns are transformed, 16 values at a time, before they are packed.
    align: int
    gated: Gated | None = None  # With it, `x` is only its `stand_in`.

    @property
    def groups(self) -> int:
        if self.offsets is not None:
            return self.offsets.shape[0]
        return self.x.shape[0] if self.x.dim() == 3 else 1

    def problem(self) -> Problem:
        chosen = {
            "no rows": not self.by_row,
            "no columns": not self.by_column,
            "stochastic": self.seeds is not None,
            "square": self.square,
            "hadamard": self.hadamard,
        }
        options = tuple(name for name, is_on in chosen.items() if is_on)
        groups = None if self.offsets is None else self.groups
        if self.gated is None:
            return cast_problem("dual_cast", self.x, self.format, rule=self.rule, groups=groups, options=options)
        options += (Part(self.gated.part).name, Activation(self.gated.nonlinearity.activation).name)
        return cast_problem("gated_cast", self.gated.gate, self.format, rule=self.rule, groups=groups, options=options)

    def empty_outputs(self) -> Parts:
        """An output that is not wanted has no rows."""
        x, format = self.x, self.format
        *stack, rows, length = x.shape
        by_row = empty_parts(format, (*stack, rows if self.by_row else 0), length, x.device)
        columns = length if self.by_column else 0
        if self.offsets is None:
            return *by_row, *empty_parts(format, (*stack, columns), rows, x.device)
        data, scales = grouped_room(format, rows, self.groups, self.align)
        return (
            *by_row,
            x.new_empty((columns, data), dtype=torch.uint8),
            x.new_empty((columns, scales), dtype=torch.uint8),
        )

    def without_groups(self, outputs: Parts) -> DualCast:
        """What is left to do where there are no groups or no rows. Empty tensors have no address to give a kernel."""
        for part in outputs[2:]:
            part.zero_()
        return self._replace(offsets=None, by_column=False)


class OuterProduct(NamedTuple):
    """`a_g @ b_g.T` for each group of two matrices' packed columns, as (groups, len(a), len(b)).

    Each operand's `length` counts all tokens, and its global scale is (groups, 1, 1). Offsets are
    checked only on the CPU, so a GPU kernel must stay inside its tensors whatever they hold.
    """

    a: Packed
    b: Packed
    offsets: Tensor
    align: int
    out_dtype: torch.dtype

    def problem(self) -> Problem:
        a, b = self.a, self.b
        return Problem(
            *("outer_product", describe_device(self.offsets.device), b.format, None, len(a.data), a.length),
            columns=len(b.data),
            out_dtype=self.out_dtype,
            a_format=a.format,
            groups=len(self.offsets),
        )

    def empty_output(self) -> Tensor:
        shape = (self.offsets.shape[0], self.a.data.shape[0], self.b.data.shape[0])
        return self.a.data.new_empty(shape, dtype=self.out_dtype)
