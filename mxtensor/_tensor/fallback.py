"""Every operation without a handler: it runs on the decoded values, unless it would write to them."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from mxtensor._tensor.base import BlockScaledTensor

aten = torch.ops.aten

IN_PLACE_METHODS = {
    f"__{name}__"
    for name in "setitem iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor ilshift irshift".split()
}
# These read memory through strides, which a packed tensor only pretends to have.
STRIDED_OPERATORS = {aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter}


def refuse_write(name: object) -> RuntimeError:
    lora = ". To merge LoRA adapters, call mxtensor.integrations.peft.merge_lora" if "peft" in sys.modules else ""
    return RuntimeError(
        f"{name} would change a packed tensor in place; compute on q.dequantize(), "
        f"and store the result with q.copy_(result){lora}"
    )


class DecodedView(Tensor):
    """The dense result of a view that cuts through blocks. A write would never reach its base, so it raises."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        changes_values = name.endswith("_") and not name.endswith("__") and name not in ("requires_grad_", "detach_")
        in_place = changes_values or name in IN_PLACE_METHODS or kwargs.get("inplace")
        if any(isinstance(t, cls) for t in tree_leaves((args[:1] if in_place else (), kwargs.get("out")))):
            raise RuntimeError(
                f"{name} cannot write through a view that cuts a packed tensor's blocks; "
                "slice at multiples of the block size, or .clone() the view"
            )
        if any(issubclass(other, BlockScaledTensor) for other in types):
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            if name in ("__deepcopy__", "__reduce_ex__", "__repr__"):
                return func(args[0].detach(), *args[1:], **kwargs)
            result = func(*args, **kwargs)
            if in_place or not args or not isinstance(args[0], cls):
                return result
            is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
            return tree_map_only(Tensor, lambda t: _guard(t) if is_alias(t, args[0]) else t, result)


def _guard(dense: Tensor) -> Tensor:
    if type(dense) is Tensor:
        dense.__class__ = DecodedView
    return dense


def run_on_decoded(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], packed_types: Any = BlockScaledTensor
) -> Any:
    # Inference mode skips the dispatch key that takes composite operators apart.
    decomposed = func.decompose(*args, **kwargs)
    if decomposed is not NotImplemented:
        return decomposed
    for position, argument in enumerate(func._schema.arguments):
        value = args[position] if position < len(args) else kwargs.get(argument.name)
        written = argument.alias_info is not None and argument.alias_info.is_write
        # Collectives fill their arguments without saying so in their schemas.
        if (written or func.namespace == "c10d") and any(isinstance(t, packed_types) for t in tree_leaves(value)):
            raise refuse_write(func)
    if func.overloadpacket in STRIDED_OPERATORS:
        raise RuntimeError(f"{func} needs dense memory, which a packed tensor lacks; call it on q.dequantize()")
    args, kwargs = tree_map_only(packed_types, methodcaller("dequantize"), (args, kwargs))
    if func in (aten.view.default, aten._unsafe_view.default):
        args = (args[0].contiguous(), *args[1:])
    result = func(*args, **kwargs)
    return tree_map_only(Tensor, _guard, result) if func.is_view else result


BlockScaledTensor._fallback = staticmethod(run_on_decoded)
