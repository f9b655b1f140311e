"""The `forward` of a converted module. It runs the module's own under an `Interceptor`, and tells what that missed."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from mxtensor import _compat
from mxtensor.training._following import Tracked
from mxtensor.training._functions import BackwardHooks, is_foreign_function, nodes_between, unmade_gradients
from mxtensor.training._interceptor import Interceptor
from mxtensor.training._products import claimed
from mxtensor.training._target import Target, is_dense

TARGETS = "_mxtensor_training_targets"  # The attribute in which a converted module lists its weights.
BORROWED = "_mxtensor_training_borrowed"  # That in which it lists the paths of modules whose weights it reads.
FUSION = "_mxtensor_training_fusion"  # That in which a gated MLP or experts hold their `Fusion`.


def converted_forward(module: nn.Module, previous: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `module.forward`. `previous` is what else had been put there, if anything."""
    fusion = getattr(module, FUSION, None) if previous is None else None
    if fusion is not None and (out := fusion.run(module, args, kwargs)) is not None:
        return out
    targets = _targets(module)
    borrowed = getattr(module, BORROWED, ())
    forward = partial(type(module).forward, module) if previous is None else previous
    if not targets and not borrowed:
        return forward(*args, **kwargs)
    if previous is None and type(module).forward is nn.Linear.forward and len(args) == 1:
        return targets[0].linear(args[0], module.weight, module.bias)  # type: ignore[arg-type]
    if torch.compiler.is_compiling():
        return _compat.compile_with_mode(_intercepted, module, forward, args, kwargs)
    _compat.prepare_compiler_for_modes()  # The forward may call a compiled function.
    return _intercepted(module, forward, args, kwargs)


def replicate(module: nn.Module) -> nn.Module:
    """A replica for `nn.DataParallel`. torch copies attributes, so its forward would be bound to the original."""
    replica = getattr(type(module), _compat.REPLICATE)(module)
    vars(replica)[_compat.REPLICATE] = partial(replicate, replica)
    forward = vars(module).get("forward")
    if isinstance(forward, partial) and forward.func is converted_forward:
        vars(replica)["forward"] = partial(converted_forward, replica, forward.args[1])
    return replica


def _targets(module: Any) -> list[Target]:
    """A weight that mxtensor.convert has packed since multiplies by itself."""
    return [target for target in getattr(module, TARGETS, ()) if is_dense(module, target.attribute)]


def _weights(module: nn.Module) -> list[Tracked]:
    weights = []
    for path in ("", *getattr(module, BORROWED, ())):
        holder: Any = module
        for step in path.split(".") if path else ():
            holder = getattr(holder, step, None)  # A stage of a pipeline keeps only some layers.
        for target in _targets(holder):
            name = f"{type(module).__name__}.{path}{'.' if path else ''}{target.attribute}"
            weights.append(Tracked(name, getattr(holder, target.attribute), target, bool(path)))
    return weights


def _intercepted(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    weights = _weights(module)
    for weight in weights:
        if not weight.is_borrowed:
            claimed(weight.tensor)  # A module above may be following it too.
    is_traced = torch.compiler.is_dynamo_compiling()
    trace = _compat.current_trace() if is_traced else ""
    first_node = 0 if is_traced else _compat.next_node_number()
    mode = Interceptor(weights)
    with mode:
        out = forward(*args, **kwargs)
    if not torch.compiler.is_dynamo_compiling():
        _review(mode, (args, kwargs), out, first_node)
    elif trace == _compat.current_trace():
        _review_trace(mode)
    else:  # There has been a graph break, so some of the call is in autograd's graph alone.
        torch.compiler.disable(_review)(mode, (args, kwargs), out, first_node)
    return out


def _review_trace(mode: Interceptor) -> None:
    for weight in mode.follower.weights:
        if not weight.is_reached and not weight.is_borrowed and _compat.is_used_in_trace(weight.tensor):
            weight.is_touched = True
    _review_forward(mode.follower.weights)
    if not mode.has_eager_function:
        _review_backward(mode.follower.weights)


def _review(mode: Interceptor, inputs: Any, outputs: Any, first_node: int) -> None:
    """A weight that the mode never saw is at fault only if it gets a gradient all the same."""
    weights = mode.follower.weights
    unseen = [weight for weight in weights if not weight.is_reached and not weight.is_borrowed]
    nodes = list(nodes_between(inputs, outputs, first_node)) if unseen or mode.has_eager_function else []
    leaves = [getattr(node, "variable", None) for node in nodes] if unseen else []
    for weight in unseen:
        if weight.tensor.grad_fn in nodes or any(leaf is weight.tensor for leaf in leaves):
            weight.is_touched = True
    _review_forward(weights)
    if not mode.has_eager_function:
        _review_backward(weights)
    elif functions := [node for node in nodes if is_foreign_function(node)]:
        backward = Interceptor(weights, is_backward=True, saves_copies=_compat.has_saved_tensor_hooks())
        BackwardHooks(functions, backward, partial(_review_backward, weights))


def _review_forward(weights: Sequence[Tracked]) -> None:
    for weight in weights:
        if weight.fault:
            _tell(weight.name, weight.fault, weight.target.strict)
        elif weight.is_touched and not weight.is_reached:
            _tell(weight.name, "is used, but in no product that can be quantized", weight.target.strict)


def _review_backward(weights: Sequence[Tracked]) -> None:
    for weight in weights:
        if unmade := unmade_gradients(weight):
            fault = f"is multiplied in an autograd.Function whose backward hides its {' and '.join(unmade)}"
            _tell(weight.name, fault, weight.target.strict)


@_compat.constant_when_compiled
def _tell(name: str, fault: str, strict: bool) -> None:
    message = (
        f"in this call {name} {fault}, so it trains unquantized there; "
        "exclude it, or call mxtensor.training.linear or grouped_mm"
    )
    if strict:
        raise RuntimeError(message)
    warnings.warn(message, stacklevel=2)
