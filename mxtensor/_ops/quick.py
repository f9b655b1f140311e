"""Training's operators in forms that the C++ core serves with no Python, which would outlast a small call's work.

They are for eager calls on the CPU that nothing watches. Modes, profilers and compilers meet the usual operators.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from mxtensor import _compat
from mxtensor._backends.cpu import operators
from mxtensor._backends.training import Parts
from mxtensor._formats import SCALE_RULES
from mxtensor._layouts import Packed
from mxtensor._ops import layers  # noqa: F401  It binds the core to torch.
from mxtensor._ops.frozen import define_frozen
from mxtensor._ops.library import have_memory
from mxtensor._ops.product import CODED_FORMATS, check_offsets, frozen_product, kind_code

FORMAT_CODES = {name: code for code, name in enumerate(CODED_FORMATS)}
RULE_CODES = {rule: code for code, rule in enumerate(SCALE_RULES)}
NOT_GATED = (None, None, 0, 0, 0.0, 0.0)

_kind_code = cache(kind_code)


def serves(x: Tensor, offsets: Tensor | None, tokens: int) -> bool:
    """Offsets are checked here, since an error that passes through the core loses its type."""
    if torch.compiler.is_compiling() or not x.is_cpu or not operators.are_enabled() or _compat.is_observed():
        return False
    if offsets is not None and type(offsets) is Tensor:
        if not have_memory(offsets):
            return False
        check_offsets(offsets, tokens)
    return True


def multiply(a: Packed, b: Packed, offsets: Tensor | None, dtype: torch.dtype, bias: Tensor | None) -> Tensor:
    """For operands in the canonical layout."""
    length = None if a.data.shape[-1] == b.length else b.data.new_empty((b.length, 0))
    kind = _kind_code(b.format.name, b.layout, a.format.name, False)
    return frozen_product(*a[:3], *b[:3], offsets, length, kind, dtype, bias, 1.0, 1.0)


def _usual_cast(*arguments: Any) -> Parts:
    x, offsets, row_global, column_global, seeds, format, rule, *flags, align = arguments[:12]
    by_row, by_column, square, hadamard = map(bool, flags)
    choices = CODED_FORMATS[format], SCALE_RULES[rule], by_row, by_column
    usual = torch.ops.mxtensor
    if arguments[12] is None:
        return usual.dual_cast(x, offsets, row_global, column_global, seeds, *choices, square, hadamard, align)
    return usual.gated_cast(x, *arguments[12:], offsets, seeds, *choices, hadamard, align)


def _usual_outer_product(*arguments: Any) -> Tensor:
    formats = (CODED_FORMATS[code] for code in arguments[7:9])
    return torch.ops.mxtensor.outer_product(*arguments[:7], *formats, *arguments[9:])


# With `up`, `x` is the gate of a gated cast.
cast = define_frozen(
    "quick_cast(Tensor x, Tensor? offsets, Tensor? row_global, Tensor? column_global, Tensor? seeds, int format, "
    "int rule, int by_row, int by_column, int square, int hadamard, int align, "
    "Tensor? up, Tensor? grad, int part, int activation, float slope, float limit) -> (Tensor, Tensor, Tensor, Tensor)",
    _usual_cast,
    _usual_cast,
)
outer_product = define_frozen(
    "quick_outer_product(Tensor a, Tensor a_scale, Tensor? a_global, Tensor b, Tensor b_scale, Tensor? b_global, "
    "Tensor offsets, int a_format, int b_format, int tokens, int align, ScalarType out_dtype) -> Tensor",
    _usual_outer_product,
    _usual_outer_product,
)
operators.register_training()
