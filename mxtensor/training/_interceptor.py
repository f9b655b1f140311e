"""The mode that sees each of torch's calls in a converted module, and takes over the products with its weights."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mxtensor import _compat
from mxtensor._model.contractions import Contraction, contraction_of
from mxtensor._model.products import Product, product_of
from mxtensor.training import _functions
from mxtensor.training._following import Follower, Mark, Tracked
from mxtensor.training._sharded import is_sharded
from mxtensor.training._spellings import Multiplier, evaluated, flattened

# A call with one of these in its name is a product, even where its arguments are not understood.
PRODUCT_WORDS = ("mm", "mv", "matmul", "linear", "dot", "einsum", "inner", "conv", "attention")


class Interceptor(TorchFunctionMode):
    """Runs each product that holds a converted weight, or a view or a copy of one, by that weight's recipe."""

    def __init__(self, weights: Sequence[Tracked], is_backward: bool = False, saves_copies: bool = False) -> None:
        super().__init__()
        self.follower = Follower(weights)
        self.is_backward = is_backward  # Of an autograd.Function.
        self.saves_copies = saves_copies
        self.is_training = torch.is_grad_enabled()
        self.has_eager_function = False
        self.checkpoint = None if torch.compiler.is_compiling() else _compat.current_checkpoint()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return _compat.allowing_side_effects(self._call, func, args, kwargs or {})
        checkpoint = _compat.current_checkpoint()
        if checkpoint is not None and checkpoint is not self.checkpoint:
            self._join(checkpoint)
        return self._call(func, args, kwargs or {})

    def _join(self, checkpoint: Any) -> None:
        """A checkpoint that starts inside the module would run its part again with no mode."""
        recompute = checkpoint.recompute_fn
        if not isinstance(recompute, partial) or recompute.args[:1] != (self.follower.weights,):
            checkpoint.recompute_fn = partial(_recompute, self.follower.weights, recompute)

    def _watching(self, part: Callable[..., Any]) -> Callable[..., Any]:
        def run(args: Any, kwargs: Any) -> Any:
            with self:
                return part(*args, **kwargs)

        return lambda *args, **kwargs: _compat.allowing_side_effects(run, args, kwargs)

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = f"{getattr(func, '__name__', '')}".partition(".")[0]  # Dynamo needs the formatting to see a string.
        if name == "positive" and "input" in kwargs:
            return self.follower.claim(kwargs["input"])
        if name == "tag_activation_checkpoint":  # The compiler's checkpoint is one call, whose part no mode would see.
            return func(self._watching(args[0]), *args[1:], **kwargs)
        call = product_of(name, args, kwargs) or contraction_of(name, args, kwargs)
        if call is not None:
            out = self._multiply(call, name)
            return func(*args, **kwargs) if out is None else out
        result = func(*args, **kwargs)
        arguments = [*args, *kwargs.values()]
        if any(word in name for word in PRODUCT_WORDS):
            self._miss(
                [each for given in arguments for each in (given if isinstance(given, (list, tuple)) else [given])], name
            )
        elif name != "__get__" or _is_no_gradient(func):
            self.follower.follow(name, arguments, result)
        return result

    def _multiply(self, call: Product | Contraction, name: str) -> Tensor | None:
        """None for a product that is left to torch."""
        operands = (call.left, call.right) if isinstance(call, Product) else call.operands
        marks = [self.follower.mark_of(operand) for operand in operands]
        usable = [
            index for index, mark in enumerate(marks) if mark is not None and mark.weights and not mark.is_changed
        ]
        if isinstance(call, Contraction) and len(operands) > 2:
            return self._multiply_in_turn(call, usable[0]) if usable else self._miss(operands, name)
        for index in usable[::-1]:
            mark: Any = marks[index]
            flat = flattened(call, index == 0, mark.weights[0].target.recipe.quantization_aware)
            if flat is not None and _is_supported(flat[0], index == 0):
                multiplier = self._multiplier(mark, flat[0], index == 0)
                return None if multiplier is None else evaluated(call, flat, multiplier, index == 0)
        if all(mark is None for mark in marks) and self._place() == "backward":
            return self._unmarked_gradient(call)
        return self._miss(operands, name)

    def _multiply_in_turn(self, contraction: Contraction, index: int) -> Tensor:
        pair, others = contraction.first_pair(index)
        first = self._call(torch.einsum, (pair.equation, *pair.operands), {})
        operands = (first, *[contraction.operands[other] for other in others])
        rest = Contraction(operands, (pair.result, *[contraction.terms[other] for other in others]), contraction.result)
        return self._call(torch.einsum, (rest.equation, *rest.operands), {})

    def _place(self) -> str:
        """The pass of an autograd.Function that is running, if any is."""
        if torch.is_grad_enabled():
            return ""
        if self.is_backward:
            return "backward"
        if not self.is_training:
            return ""
        if not torch.compiler.is_dynamo_compiling():
            return "eager forward" if _compat.is_in_autograd_function() else ""
        return _compat.traced_autograd_pass() or "eager forward"  # A compiled function cannot see what called it.

    def _multiplier(self, mark: Mark, product: Product, weight_is_left: bool) -> Multiplier | None:
        place = self._place()
        for weight in mark.weights:
            weight.is_reached = True
            if self.is_backward and not place:  # It runs the forward pass again, and autograd does the rest.
                weight.owes_input_gradient = False
                weight.owes_weight_gradient = False
        target = mark.weights[0].target
        if place == "backward":
            if target.recipe.quantization_aware or is_sharded(product.left) or is_sharded(product.right):
                return None
            if not _functions.is_recomputed(mark, product, weight_is_left):
                return _functions.input_gradient(mark.weights)
        elif place:
            _functions.note_forward(mark, product, weight_is_left)
            if place == "eager forward":
                self.has_eager_function = True
        return target

    def _unmarked_gradient(self, call: Product | Contraction) -> Tensor | None:
        flat = flattened(call, False, False)
        if flat is None or any(
            is_sharded(each) or not each.is_floating_point() for each in (flat[0].left, flat[0].right)
        ):
            return None
        found = _functions.unmarked_gradient(self.follower.weights, flat[0], self.saves_copies)
        return None if found is None or found[0] is None else evaluated(call, flat, found[0], found[1])

    def _miss(self, operands: Sequence[Any], name: str) -> Any:
        for operand in operands:
            mark = self.follower.mark_of(operand)
            if mark is not None:
                how = (
                    "is changed, or joined to other values, before its product"
                    if mark.is_changed
                    else f"goes into {name}"
                )
                for weight in mark.weights:
                    weight.fault = how


def _recompute(weights: Sequence[Tracked], recompute: Callable[..., None], *args: Any) -> None:
    with Interceptor(weights):
        recompute(*args)


def _is_no_gradient(getter: Any) -> bool:
    return torch.compiler.is_dynamo_compiling() or "grad" not in getattr(getter.__self__, "__name__", "")


def _is_supported(product: Product, weight_is_left: bool) -> bool:
    """torch refuses a bias in a grouped product, and two matrices in groups hold no weight."""
    weight = product.left if weight_is_left else product.right
    return not product.is_grouped or (product.addend is None and weight.dim() == 3)
