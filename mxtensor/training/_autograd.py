"""The differentiable products. Each quantizes inside, so that parameters stay ordinary tensors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxtensor import _compat
from mxtensor._backends.training import Gated
from mxtensor._formats import FORMATS, Format
from mxtensor._layouts import Packed
from mxtensor._ops import casts
from mxtensor._ops.training import global_scale_for
from mxtensor.training._operands import cast, matrix_maxima, multiply, multiply_columns, multiply_plainly
from mxtensor.training._recipe import Recipe
from mxtensor.training._reuse import Casts, Pair, weight_casts

Operand = Tensor | Packed | None
Gradients = tuple[Tensor | None, ...]


def save(ctx: Any, *operands: Operand) -> None:
    """Packed parts go through `save_for_backward` too, where checkpointing and offloading find them."""
    tensors: list[Tensor | None] = []
    for operand in operands:
        is_packed = isinstance(operand, Packed)
        tensors += [operand.data, operand.scale, operand.global_scale] if is_packed else [operand, None, None]  # type: ignore[list-item, union-attr]
    ctx.save_for_backward(*tensors)
    ctx.packings = [(each.format.name, each.length) if isinstance(each, Packed) else None for each in operands]


def restore(ctx: Any) -> list[Any]:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError("a quantized product has no second derivative; leave out create_graph, or exclude the layer")
    tensors, operands = ctx.saved_tensors, []
    for index, packing in enumerate(ctx.packings):
        data, scale, global_scale = tensors[3 * index : 3 * index + 3]
        operands.append(data if packing is None else Packed(data, scale, global_scale, FORMATS[packing[0]], packing[1]))
    return operands


def is_narrowed(weight: Tensor, recipe: Recipe) -> bool:
    """Whether these are experts under bfloat16 autocast, the only dtype that grouped tensor-core products give."""
    device = weight.device.type
    if weight.dim() != 3 or recipe.quantization_aware or device == "meta":
        return False
    return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.bfloat16


class Form(NamedTuple):
    """How a weight's gradient is to be made: laid out as the weight is, which spares autograd a copy."""

    dtype: torch.dtype
    is_transposed: bool


def form_of(weight: Tensor, recipe: Recipe) -> Form:
    # Autograd widens a narrowed gradient, as it does after autocast's own casts.
    return Form(torch.bfloat16 if is_narrowed(weight, recipe) else weight.dtype, weight.stride(-1) != 1)


def describe_layer(ctx: Any, weight: Tensor, bias: Tensor | None, recipe: Recipe, wanted: tuple[bool, bool]) -> None:
    ctx.recipe = recipe
    ctx.wanted = wanted
    ctx.form = form_of(weight, recipe)
    ctx.bias_dtype = None if bias is None else bias.dtype


def due_gradients(ctx: Any) -> tuple[bool, bool]:
    """Whether this pass needs the gradient of each operand. A pipeline takes the two in separate passes."""
    return ctx.wanted[0] and _compat.is_gradient_due(ctx, 0), ctx.wanted[1] and _compat.is_gradient_due(ctx, 1)


def weight_gradient(form: Form, grad: Any, x: Any, offsets: Tensor | None) -> Tensor:
    """`grad.T @ x`."""
    left, right = (x, grad) if form.is_transposed else (grad, x)
    if isinstance(x, Packed):
        result = multiply_columns(left, right, offsets, form.dtype)
    else:
        result = multiply_plainly(left.t(), right, offsets).to(form.dtype)
    return result.transpose(-2, -1) if form.is_transposed else result


def bias_gradient(ctx: Any, grad: Tensor) -> Tensor | None:
    """For a bias that is the third argument."""
    is_due = ctx.needs_input_grad[2] and _compat.is_gradient_due(ctx, 2)
    return grad.sum(0, dtype=torch.float32).to(ctx.bias_dtype) if is_due else None


def _quantized_products(recipe: Recipe, wanted: tuple[bool, bool]) -> tuple[bool, bool, bool]:
    """Whether the output, and the gradient of each operand, is both wanted and quantized."""
    kept = recipe.high_precision
    return "output" not in kept, wanted[0] and "input_gradient" not in kept, wanted[1] and "weight_gradient" not in kept


def cast_input(
    x: Tensor | Gated,
    recipe: Recipe,
    by_row: bool,
    by_column: bool,
    offsets: Tensor | None,
    shared: Casts | None = None,
) -> Pair:
    def caster(by_row: bool, by_column: bool) -> Pair:
        return cast(x, recipe, by_row, by_column, offsets, hadamard=bool(recipe.hadamard))

    return caster(by_row, by_column) if shared is None else shared.get(caster, by_row, by_column)


def cast_weight(weight: Tensor, recipe: Recipe, by_row: bool, by_column: bool, maximum: Tensor | None = None) -> Pair:
    def caster(by_row: bool, by_column: bool) -> Pair:
        return cast(weight, recipe, by_row, by_column, is_weight=True, maximum=maximum)

    return weight_casts(weight, recipe, maximum, caster, by_row, by_column)


def cast_gradient(grad: Tensor | Gated, recipe: Recipe, by_row: bool, by_column: bool, offsets: Tensor | None) -> Pair:
    return cast(grad, recipe, by_row, by_column, offsets, is_gradient=True, hadamard=bool(recipe.hadamard))


def weight_columns(saved: Tensor | Packed, recipe: Recipe, maximum: Tensor | None = None) -> Packed:
    """From what the forward pass saved: those columns, or under `recast_weights` the weight."""
    return saved if isinstance(saved, Packed) else cast_weight(saved, recipe, False, True, maximum)[1]


class Layer(torch.autograd.Function):
    """`x @ weight.T + bias`. With `offsets` the rows of `x` are grouped and `weight` is a stack.

    `wanted` says which of the two will need a gradient; `needs_input_grad` is blind to `no_grad`.
    `shared` holds what other products have cast of `x`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        offsets: Tensor | None,
        maximum: Tensor | None,
        recipe: Recipe,
        wanted: tuple[bool, bool],
        shared: Casts | None,
    ) -> Tensor:
        describe_layer(ctx, weight, bias, recipe, wanted)
        output, to_input, to_weight = _quantized_products(recipe, wanted)
        x_rows, x_columns = cast_input(x, recipe, output, to_weight, offsets, shared)
        hold_columns = to_input and not recipe.recast_weights
        rows, columns = cast_weight(weight, recipe, output, hold_columns, maximum)
        saved_x = x_columns if to_weight else x if wanted[1] else None
        save(ctx, saved_x, columns if hold_columns else weight if wanted[0] else None, offsets, maximum)
        if output:
            return multiply(x_rows, rows, offsets, x.dtype, bias)
        return multiply_plainly(x, weight.transpose(-2, -1), offsets, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, weight, offsets, maximum = restore(ctx)
        due = due_gradients(ctx)
        _, to_input, to_weight = _quantized_products(ctx.recipe, due)
        rows, columns = cast_gradient(grad, ctx.recipe, to_input, to_weight, offsets)
        grad_x = grad_weight = None
        if to_input:
            grad_x = multiply(rows, weight_columns(weight, ctx.recipe, maximum), offsets, grad.dtype)
        elif due[0]:
            grad_x = multiply_plainly(grad, weight, offsets)
        if due[1]:
            grad_weight = weight_gradient(ctx.form, columns if to_weight else grad, x, offsets)
        return grad_x, grad_weight, bias_gradient(ctx, grad), None, None, None, None, None


def _pack(x: Tensor, format: Format, rule: str, maxima: Tensor | None = None) -> Packed:
    """Any outer scale follows `maxima`, or else each row's own."""
    outer = None
    if format.has_outer_scale:
        outer = global_scale_for(casts.row_maxima(x) if maxima is None else maxima, rule, format.name)
        outer = outer.expand(*x.shape[:-1], 1)
    return casts.pack(x, format, rule, outer)


def _pack_as_converted(weight: Tensor, recipe: Recipe, maximum: Tensor | None) -> Packed:
    format = FORMATS[recipe.format]
    if format.outer_scale == "matrix" and maximum is None:
        maximum = matrix_maxima(casts.row_maxima(weight))
    return _pack(weight, format, recipe.scale_rule or format.default_rule, maximum)


def _served_weight(weight: Tensor, recipe: Recipe, maximum: Tensor | None) -> Packed:
    def caster(by_row: bool, _: bool) -> Pair:
        return _pack_as_converted(weight, recipe, maximum) if by_row else None, None

    return weight_casts(weight, recipe, maximum, caster, True, False)[0]


def _served_input(x: Tensor, format: Format, shared: Casts | None) -> Packed:
    def caster(by_row: bool, _: bool) -> Pair:
        # Tokens share no scale, so where rows would, each is a matrix of its own.
        return _pack(x[:, None] if format.block_rows > 1 else x, format, format.default_rule) if by_row else None, None

    return (caster(True, False) if shared is None else shared.get(caster, True, False))[0]


class QuantizationAwareLayer(torch.autograd.Function):
    """`Layer` with a converted model's forward pass, whose roundings have a derivative of one."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        offsets: Tensor | None,
        maximum: Tensor | None,
        recipe: Recipe,
        wanted: tuple[bool, bool],
        shared: Casts | None,
    ) -> Tensor:
        describe_layer(ctx, weight, bias, recipe, wanted)
        packed = _served_weight(weight, recipe, maximum)
        saved_x: Operand = x if wanted[1] else None
        format = None if recipe.activations is None else FORMATS[recipe.activations]
        if wanted[1] and format is not None:
            saved_x = _served_input(x, format, shared)
        save(ctx, saved_x, None if not wanted[0] else weight if recipe.recast_weights else packed, offsets, maximum)
        return multiply(x, packed, offsets, x.dtype, bias, a_format=format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, weight, offsets, maximum = restore(ctx)
        to_input, to_weight = due_gradients(ctx)
        grad_x = grad_weight = None
        if to_input:
            packed = _served_weight(weight, ctx.recipe, maximum) if ctx.recipe.recast_weights else weight
            grad_x = multiply(grad, packed, offsets, grad.dtype, across=True)
        if to_weight:
            x = casts.unpack(x, grad.dtype).flatten(0, -2) if isinstance(x, Packed) else x
            grad_weight = weight_gradient(ctx.form, grad, x, offsets)
        return grad_x, grad_weight, bias_gradient(ctx, grad), None, None, None, None, None


class OuterProducts(torch.autograd.Function):
    """`a.T @ b` for each group of their rows. Neither is a weight, so blocks are plain and nothing is rotated."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, offsets: Tensor, recipe: Recipe, wanted: tuple[bool, bool]) -> Tensor:
        ctx.recipe = recipe
        ctx.wanted = wanted
        ctx.b_dtype = b.dtype
        output, to_a, to_b = _quantized_products(recipe, wanted)
        a_rows, a_columns = cast(a, recipe, to_b, output, offsets)
        b_rows, b_columns = cast(b, recipe, to_a, output, offsets)
        save(ctx, a_rows if to_b else a if wanted[1] else None, b_rows if to_a else b if wanted[0] else None, offsets)
        if output:
            return multiply_columns(a_columns, b_columns, offsets, a.dtype)
        return multiply_plainly(a.t(), b, offsets)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        a, b, offsets = restore(ctx)
        due = due_gradients(ctx)
        _, to_a, to_b = _quantized_products(ctx.recipe, due)
        rows, columns = cast(grad, ctx.recipe, to_a, to_b, is_gradient=True)
        grad_a = grad_b = None
        if to_a:
            grad_a = multiply(b, rows, offsets, grad.dtype)
        elif due[0]:
            grad_a = multiply_plainly(b.to(grad.dtype), grad.transpose(-2, -1), offsets)
        if to_b:
            grad_b = multiply(a, columns, offsets, ctx.b_dtype)
        elif due[1]:
            grad_b = multiply_plainly(a, grad, offsets).to(ctx.b_dtype)
        return grad_a, grad_b, None, None, None
