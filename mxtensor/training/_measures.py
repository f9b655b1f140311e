"""Casts a product's operands again, as the product did, and counts what each cast loses."""

from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from mxtensor._backends.reference.training import hadamard
from mxtensor._backends.training import HADAMARD_SIZE
from mxtensor._formats import FORMATS, Format
from mxtensor._layouts import Packed
from mxtensor._ops import casts
from mxtensor._ops.training import global_scale_for
from mxtensor.training._autograd import _pack_as_converted
from mxtensor.training._operands import cast
from mxtensor.training._recipe import Recipe
from mxtensor.training._watching import Seen

Pair = tuple[Tensor, Packed]  # Rows of values, and what they became.
SUMS = ("values", "nonfinite", "nonzero", "underflowed", "saturated", "squared_error", "squared_values")
PANEL_VALUES = 1 << 22  # It bounds the memory that measuring takes.
ROUNDING_SLACK = 1 + 2.0**-20  # A float32 scale maps a maximum to the top code only to within its own rounding.


def sums_of(values: Tensor, packed: Packed) -> Tensor:
    """`SUMS`, in float64 and on the device, which is not waited for."""
    total = torch.zeros(len(SUMS), dtype=torch.float64, device=values.device)
    data, scale, outer, format, length, _ = packed.canonical()
    values, data, scale = (part.flatten(0, -2) for part in (values, data, scale))
    rows = Packed(data, scale, None if outer is None else outer.flatten(0, -2), format, length)
    step = max(PANEL_VALUES // max(length, 1), 1)
    for start in range(0, len(values), step):
        total += _panel_sums(values[start : start + step].float(), rows.take(slice(start, start + step)))
    return total


def _panel_sums(values: Tensor, packed: Packed) -> Tensor:
    element = packed.format.element
    top_codes = torch.full_like(packed.data, element.max_code * (0x11 if element.bits == 4 else 1))
    limits = casts.unpack(packed._replace(data=top_codes), torch.float32)
    decoded = casts.unpack(packed, torch.float32)
    finite = decoded.isfinite()  # One such value spoils its whole block.
    values = torch.where(finite, values, 0.0)
    decoded = torch.where(finite, decoded, 0.0)
    nonzero = values != 0
    flags = torch.ones_like(finite), ~finite, nonzero, nonzero & (decoded == 0), values.abs() > limits * ROUNDING_SLACK
    norms = [torch.linalg.vector_norm(each, dtype=torch.float64) for each in (decoded - values, values)]
    return torch.stack([*(flag.sum().double() for flag in flags), *(norm.square() for norm in norms)])


def served_input(x: Tensor, format: Format, static: Tensor | None = None) -> Pair:
    """As a packed weight's product casts it: tokens share no scale but a `static` one."""
    rows = x[:, None]
    outer = None if static is None else static[:, None].contiguous()
    if format.has_outer_scale and outer is None:
        outer = global_scale_for(casts.row_maxima(rows), format.default_rule, format.name)
    return rows, casts.pack(rows, format, format.default_rule, outer)


def forward_casts(seen: Seen, wanted: tuple[bool, bool]) -> dict[str, list[Pair]]:
    """Of the input and the weight: each one's cast for the output, or failing that for the other's gradient."""
    recipe = seen.recipe
    x = in_groups(seen.x.detach(), seen.offsets)
    weight = seen.weight.detach()
    if recipe.quantization_aware:
        inputs = [] if recipe.activations is None else [served_input(x, FORMATS[recipe.activations])]
        return {"input": inputs, "weight": [(weight, _pack_as_converted(weight, recipe, seen.maximum))]}
    if "output" not in recipe.high_precision:
        rows = cast(weight, recipe, True, False, is_weight=True, maximum=seen.maximum)[0]
        return {"input": [(x, cast(x, recipe, True, False)[0])], "weight": [(weight, rows)]}
    found: dict[str, list[Pair]] = {}
    if wanted[1] and "weight_gradient" not in recipe.high_precision:
        found["input"] = list(_column_casts(x, recipe, seen.offsets, is_gradient=False))
    if wanted[0] and "input_gradient" not in recipe.high_precision:
        found["weight"] = [(weight.mT, cast(weight, recipe, False, True, is_weight=True, maximum=seen.maximum)[1])]
    return found


def gradient_casts(grad: Tensor, recipe: Recipe, offsets: Tensor | None, wanted: tuple[bool, bool]) -> list[Pair]:
    """Its cast for the input's gradient, or failing that for the weight's."""
    grad = in_groups(grad.detach(), offsets)
    if wanted[0] and "input_gradient" not in recipe.high_precision:
        return [(grad, cast(grad, recipe, True, False, is_gradient=True)[0])]
    if wanted[1] and "weight_gradient" not in recipe.high_precision:
        return list(_column_casts(grad, recipe, offsets, is_gradient=True))
    return []


def in_groups(tokens: Tensor, offsets: Tensor | None) -> Tensor:
    """Tokens past the last offset meet no weight, and may hold anything."""
    return tokens if offsets is None else tokens[: int(offsets[-1]) if len(offsets) else 0]


def _column_casts(tokens: Tensor, recipe: Recipe, offsets: Tensor | None, is_gradient: bool) -> Iterator[Pair]:
    for begin, end in pairwise([0, *([len(tokens)] if offsets is None else offsets.tolist())]):
        if begin < end:
            group = tokens[begin:end]
            packed = cast(group, recipe, False, True, is_gradient=is_gradient, hadamard=bool(recipe.hadamard))[1]
            columns = group.t().float()
            yield hadamard(F.pad(columns, (0, -len(group) % HADAMARD_SIZE))) if recipe.hadamard else columns, packed
