"""Products inside a model's own `autograd.Function`, whose backward pass autograd does not derive.

That pass is intercepted too. Its products are told apart by the shapes that the forward ones had.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from mxtensor import _compat
from mxtensor._model.products import Product
from mxtensor.training._following import Mark, Tracked
from mxtensor.training._gradients import InputGradient, WeightGradient
from mxtensor.training._spellings import Multiplier

# Their Functions make no product with a weight, or have had it quantized already.
KNOWN_FUNCTIONS = ("mxtensor.", "torch._functorch.", "torch.distributed.")


def note_forward(mark: Mark, product: Product, weight_is_left: bool) -> None:
    """A quantization-aware recipe, like `high_precision`, leaves gradients as the Function makes them."""
    inputs, operand = product.oriented(weight_is_left)
    for weight in mark.weights:
        recipe = weight.target.recipe
        if recipe.quantization_aware:
            continue
        weight.has_inputs_last = _has_inputs_last(operand, mark)
        rows, columns = weight.tensor.shape[-2:]
        for shape in (
            (operand.shape[-2], operand.shape[-1]),
            (rows, columns) if weight.has_inputs_last else (columns, rows),
        ):
            if shape not in weight.shapes:
                weight.shapes += (shape,)
        weight.owes_weight_gradient = weight.tensor.requires_grad
        weight.owes_input_gradient = inputs.requires_grad


def _has_inputs_last(operand: Tensor, mark: Mark) -> bool:
    return (operand.stride(-1) == 1) != mark.is_relaid


def is_recomputed(mark: Mark, product: Product, weight_is_left: bool) -> bool:
    """Whether a product with a weight, in a backward pass, sums over the same axis as the forward one did."""
    operand = product.oriented(weight_is_left)[1]
    weight = mark.weights[0]
    shape = operand.shape[-2], operand.shape[-1]
    if (shape in weight.shapes) != (shape[::-1] in weight.shapes):
        return shape in weight.shapes
    return not weight.shapes or _has_inputs_last(operand, mark) == weight.has_inputs_last


def input_gradient(weights: Sequence[Tracked]) -> Multiplier | None:
    """What makes it, or None where the recipe leaves that to torch."""
    for weight in weights:
        weight.owes_input_gradient = False
    recipe = weights[0].target.recipe
    return None if "input_gradient" in recipe.high_precision else InputGradient(recipe)


def unmarked_gradient(
    weights: Sequence[Tracked], product: Product, saves_copies: bool
) -> tuple[Multiplier | None, bool] | None:
    """What makes a product with no known operand, and whether the gradient is the right one. None if it is no gradient.

    With `saves_copies`, hooks stand between the Function and what it saved, so a weight comes back without its mark.
    """
    if product.right.dim() < 2 or product.left.dim() < 2:
        return None
    left, right = product.oriented(False)
    shape = left.shape[-2], right.shape[-2]
    copied = [weight for weight in weights if saves_copies and (right.shape[-1], shape[1]) in weight.shapes]
    is_outer = left.dim() == right.dim() if product.is_grouped else True
    trained = [weight for weight in weights if weight.tensor.requires_grad and is_outer]
    owners = [weight for weight in trained if shape in weight.shapes or shape[::-1] in weight.shapes]
    if not owners:
        return (input_gradient(copied), False) if copied else None
    for weight in owners:
        weight.owes_weight_gradient = False
    for weight in copied:  # With as many tokens as outputs, the two gradients look alike.
        weight.owes_input_gradient = False
    first = owners[0]
    # A square gradient is taken to be laid out as its weight is.
    is_right = shape not in first.shapes or (shape[::-1] in first.shapes and not first.has_inputs_last)
    recipe = first.target.recipe
    return None if "weight_gradient" in recipe.high_precision else WeightGradient(recipe), is_right


def unmade_gradients(weight: Tracked) -> list[str]:
    owed = {"input_gradient": weight.owes_input_gradient, "weight_gradient": weight.owes_weight_gradient}
    return [name for name, is_owed in owed.items() if is_owed and name not in weight.target.recipe.high_precision]


def nodes_between(inputs: Any, outputs: Any, first: int) -> Iterator[Node]:
    """The graph that a call has added, as far as its results lead. Its nodes are numbered from `first`."""
    seen = {None, *(tensor.grad_fn for tensor in _tensors_in(inputs))}
    pending = [tensor.grad_fn for tensor in _tensors_in(outputs, into_objects=True)]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and _compat.number_of_node(node) >= first:
            seen.add(node)
            yield node
            pending += [following for following, _ in node.next_functions]


def _tensors_in(value: Any, into_objects: bool = False) -> Iterator[Tensor]:
    for leaf in _compat.tree_leaves(value):
        if isinstance(leaf, Tensor):
            yield leaf
        elif into_objects:
            yield from _tensors_in(list(getattr(leaf, "__dict__", {}).values()))


def is_foreign_function(node: Node) -> bool:
    function = _compat.function_of_node(node)
    return function is not None and not function.__module__.startswith(KNOWN_FUNCTIONS)


class BackwardHooks:
    """Runs some nodes' backward passes under a mode, and calls `finish` after the last."""

    def __init__(self, nodes: Sequence[Node], mode: TorchFunctionMode, finish: Callable[[], None]) -> None:
        self.mode = mode
        self.finish = finish
        self.pending = len(nodes)
        for node in nodes:
            node.register_prehook(self._before)
            node.register_hook(self._after)

    def _before(self, gradients: Any) -> None:
        if not torch.is_grad_enabled():  # A quantized product has no second derivative.
            self.mode.__enter__()  # If the node raises, the engine itself restores the modes.

    def _after(self, results: Any, gradients: Any) -> None:
        if not torch.is_grad_enabled():
            self.mode.__exit__(None, None, None)
        self.pending -= 1
        if self.pending == 0:
            self.finish()
