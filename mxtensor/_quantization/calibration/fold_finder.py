"""Finds a block's folds by experiment, so that they hold for any architecture, or are left out.

A trial uses powers of two, under which a true fold changes no bit of the block's output.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mxtensor import _compat
from mxtensor._model.families import without_expert_number
from mxtensor._model.weights import Role, Weight
from mxtensor._quantization.calibration.folds import Changes, Fold, Norm, Rows, bias_of, changed, output_axis
from mxtensor._quantization.calibration.observer import Observer, Sighting, quick_products
from mxtensor._quantization.calibration.running import Call

TRIAL_FACTOR = 8.0  # Large, so that a reader that was missed shows beside the residual stream.
HEAD_WIDTHS = ("v_head_dim", "head_dim", "head_size", "attention_head_size")


class FoldFinder:
    """`weights` and `norms` are those of the block that may change."""

    def __init__(self, block: nn.Module, call: Call, weights: Sequence[Weight], norms: Sequence[nn.Module]) -> None:
        self._block = block
        self._call = call
        self._weights = {weight.name: weight for weight in weights}
        self._layers = [weight for weight in weights if weight.role in (Role.LINEAR, Role.EXPERTS, Role.ROUTER)]
        self._generator = torch.Generator().manual_seed(0)
        self._order: dict[str, None] = {}
        self._norm_calls: dict[nn.Module, Call] = {}
        with ExitStack() as stack, Observer(weights, lambda sighting: self._order.setdefault(sighting.name)):
            for norm in norms:
                stack.enter_context(norm.register_forward_pre_hook(self._keep_call, with_kwargs=True))
            self._expected = _features(call.run(block))

    def _keep_call(self, norm: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._norm_calls[norm] = Call(args, kwargs)

    def folds(self, wanted: set[str]) -> list[Fold]:
        """Those that reach the input of a `wanted` weight."""
        folds = [fold for fold in self._norm_folds() if wanted & {weight.name for weight in fold.readers}]
        folds = [fold for fold in folds if self._holds([fold])]
        done = {without_expert_number(weight.name) for fold in folds for weight in fold.readers}
        for name in self._order:
            if name in wanted and without_expert_number(name) not in done:
                done.add(without_expert_number(name))
                guesses = self._projection_folds(self._weights[name])
                folds += next((guess for guess in guesses if self._holds(guess)), [])
        return folds

    def is_unchanged(self, steps: float, share: float = 0.9) -> bool:
        """Whether the block's output is as it was, to within so many steps of its dtype for that share of tokens."""
        with quick_products():
            output = _features(self._call.run(self._block))
        expected = self._expected.float()
        errors = (output.float() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
        errors = errors[expected.isfinite().all(-1)]
        tolerance = steps * max(torch.finfo(output.dtype).eps, 1e-5)
        return bool(errors.numel() and errors.isfinite().all() and (errors <= tolerance).float().mean() >= share)

    def _coins(self, shape: Sequence[int]) -> Tensor:
        return (torch.rand(tuple(shape), generator=self._generator) < 0.5).to(self._expected.device)

    def _holds(self, folds: Sequence[Fold]) -> bool:
        with ExitStack() as stack:
            for fold in folds:
                factors = torch.where(self._coins(fold.shape), TRIAL_FACTOR, 1 / TRIAL_FACTOR).float()
                if isinstance(fold.source, Norm):  # `1 + weight` would round.
                    stack.enter_context(fold.source.module.register_forward_hook(_multiplying(1 / factors)))
                    stack.enter_context(changed(fold.readers_multiplied(factors)))
                else:
                    stack.enter_context(changed(fold.changes(factors)))
            return self.is_unchanged(steps=0.5, share=0.99)  # Most tokens may be padding, which nothing moves.

    def _siblings(self, weight: Weight) -> list[Weight]:
        """Itself, or its like in every expert, whether or not a token went there."""
        pattern = without_expert_number(weight.name)
        return [other for name, other in self._weights.items() if without_expert_number(name) == pattern]

    def _norm_folds(self) -> Iterator[Fold]:
        """Each norm silences channels of its own choosing, by which the weights that read it are known."""
        norms = [norm for module, call in self._norm_calls.items() if (norm := self._as_norm(module, call))]
        kept = {norm: self._coins(norm.module.get_parameter("weight").shape) for norm in norms}
        heard: dict[str, Tensor] = {}

        def listen(sighting: Sighting) -> None:
            for rows in sighting.inputs.values():
                heard[sighting.name] = (rows != 0).any(0) | heard.get(sighting.name, False)

        def overhear(weight: Weight, module: nn.Module, args: tuple[Any, ...]) -> None:
            """For one that is multiplied as a copy, as routers are in float32."""
            if args and isinstance(args[0], Tensor) and args[0].shape[-1:] == (weight.tensor.shape[weight.axis],):
                listen(Sighting(weight.name, {0: args[0].reshape(-1, args[0].shape[-1])}, whole=True))

        with ExitStack() as stack, Observer(self._weights.values(), listen):
            for norm, channels in kept.items():
                stack.enter_context(norm.module.register_forward_hook(_multiplying(channels)))
            for weight in (weight for weight in self._layers if weight.name not in self._order):
                stack.enter_context(weight.uses[0].module.register_forward_pre_hook(partial(overhear, weight)))
            self._call.run(self._block)
        idle_widths = self._idle_widths({*heard, *self._order})
        for norm, channels in kept.items():
            if len(channels) in idle_widths:
                continue
            readers: dict[Weight, Tensor] = {}
            for name, loud in heard.items():
                if (
                    len(loud) % len(channels) == 0
                    and loud.any()
                    and not (loud.view(-1, len(channels)) > channels).any()
                ):
                    repeated = torch.arange(len(loud), device=loud.device) % len(channels)
                    readers |= dict.fromkeys(self._siblings(self._weights[name]), repeated)
            yield Fold(norm, readers, tuple(channels.shape))

    def _idle_widths(self, used: set[str]) -> set[int]:
        """The inputs of the weights that this data never reaches. Other data may show them to read any norm."""
        kinds = set(map(without_expert_number, used))
        idle = (weight for weight in self._layers if without_expert_number(weight.name) not in kinds)
        return {weight.tensor.shape[weight.axis] for weight in idle}

    def _as_norm(self, module: nn.Module, call: Call) -> Norm | None:
        """Tells `weight` from `1 + weight` by which of them doubles a channel when it doubles."""
        weight = module.get_parameter("weight")
        factors = (1 + self._coins(weight.shape)).to(weight.dtype)
        plain: Changes = {(module, "weight"): torch.ones_like(weight)}
        if (bias := bias_of(module, "weight")) is not None:
            plain[bias] = getattr(*bias) / factors
        with changed(plain):
            single = call.run(module)
        if not isinstance(single, Tensor) or single.shape[-1:] != weight.shape:
            return None
        for offset in (0, 1):
            with changed({(module, "weight"): factors * (1 + offset) - offset}):
                if torch.allclose(call.run(module), single * factors, rtol=0.02, atol=1e-3, equal_nan=True):
                    return Norm(module, offset)
        return None

    def _projection_folds(self, reader: Weight) -> Iterator[list[Fold]]:
        """Guesses, likeliest first. Each has a fold for every expert that is a module of its own."""
        earlier = list(self._order)[: list(self._order).index(reader.name)]
        stack = tuple(reader.tensor.shape[:-2])
        for source in (self._weights[name] for name in reversed(earlier)):
            if _parent(source.name) != _parent(reader.name) or tuple(source.tensor.shape[:-2]) != stack:
                continue
            sources = {_parent(weight.name): weight for weight in self._siblings(source)}
            pairs = [(sources.get(_parent(weight.name)), weight) for weight in self._siblings(reader)]
            pairs = [(a, b) for a, b in pairs if a and (_shape(a), _shape(b)) == (_shape(source), _shape(reader))]
            sizes = source.tensor.shape[output_axis(source)], reader.tensor.shape[reader.axis]
            for rows in _wirings(*sizes, self._heads(reader)):
                rows, channels = rows.to(reader.tensor.device).unique(return_inverse=True)
                yield [Fold(Rows(a, rows), {b: channels}, (*stack, len(rows))) for a, b in pairs if a]

    def _heads(self, reader: Weight) -> tuple[int, int] | None:
        """The width of an attention's value heads, and how many query heads share each."""
        for module in self._block.modules():
            widths = [width for name in HEAD_WIDTHS if isinstance(width := getattr(module, name, None), int)]
            if widths and reader.uses[0].module in module.children():
                return widths[0], getattr(module, "num_key_value_groups", 1)
        return None


def _features(output: Any) -> Tensor:
    """A block's hidden state, or a whole model's first output that is not its loss. With neither, no fold holds."""
    leaves = _compat.tree_leaves(dict(output) if isinstance(output, Mapping) else output)
    tensors = (leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.dim())
    return next(tensors, torch.empty(0, 1))


def _wirings(outputs: int, inputs: int, heads: tuple[int, int] | None) -> Iterator[Tensor]:
    """For each input of a reader, the output of a projection that it may be proportional to."""
    rows = torch.arange(outputs)
    if heads is not None and inputs % (heads[0] * heads[1]) == 0:
        width, sharing = heads
        count = inputs // (width * sharing)
        if outputs >= count * width:
            yield rows[-count * width :].view(count, 1, width).expand(-1, sharing, -1).flatten()
        if outputs > count * width and outputs % count == 0:  # Each head's values follow its keys.
            yield rows.view(count, 1, -1)[..., -width:].expand(-1, sharing, -1).flatten()
    elif outputs == inputs:
        yield rows
    elif outputs == 2 * inputs:  # A gate and its values.
        yield from (rows[inputs:], rows[:inputs], rows[1::2], rows[::2])


def _multiplying(factors: Tensor) -> Callable[..., Tensor]:
    return lambda module, args, output: output * factors.to(output.dtype)


def _parent(name: str) -> str:
    return name.removesuffix(".weight").rpartition(".")[0]


def _shape(weight: Weight) -> torch.Size:
    return weight.tensor.shape
