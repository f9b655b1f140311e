"""Every operation without a handler: it runs on the decoded values, unless it would change them."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mxtensor import _compat
from mxtensor._tensor import followers
from mxtensor._tensor.pointers import WithoutMemory, dlpack_of_copy, has_values

aten = torch.ops.aten

# These read memory through strides, which a packed tensor only pretends to have.
STRIDED_OPERATORS = {aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter}
UNDECLARED_VIEWS = {aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default}
# Given no batch, these add a dimension in place, even where they drop nothing.
CHANNEL_DROPOUTS = (F.dropout1d, F.dropout2d, F.dropout3d)
RUNNING_STATISTICS = ("running_mean", "running_var")


class RefusedWrite(RuntimeError):
    def __init__(self, message: str, target: Tensor | None = None) -> None:
        super().__init__(message)
        self.target = target


class NeedsDenseMemory(RuntimeError):
    """An operator would read a packed tensor's memory through its strides."""


def refuse_write(operator: object, target: Tensor, through_view: bool) -> RefusedWrite:
    if through_view:
        return RefusedWrite(
            f"{operator} cannot write through this view of a packed tensor: it cuts a block or rearranges the scales; "
            "slice at multiples of the block size, copy the whole tensor, or .clone() the view",
            target,
        )
    lora = ". To merge LoRA adapters, call mxtensor.integrations.peft.merge_lora" if "peft" in sys.modules else ""
    return RefusedWrite(
        f"{operator} would change a packed tensor in place; compute on q.dequantize(), "
        f"and store the result with q.copy_(result){lora}",
        target,
    )


def written_by(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that it may write to. Collectives and batch norms do not say so in their schemas."""
    arguments = _compat.schema_of(operator).arguments
    values = dict(zip([argument.name for argument in arguments], args, strict=False)) | kwargs
    if operator.namespace == "c10d" or operator.overloadpacket is torch.ops.aten.set_:  # `set_` makes an alias.
        names = list(values)
    else:
        names = [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write]
    if "momentum" in values and values.get("training", True):
        names += [name for name in RUNNING_STATISTICS if name not in names]
    return [leaf for leaf in _compat.tree_leaves([values.get(name) for name in names]) if isinstance(leaf, Tensor)]


def can_be_tried(operator: Any, target: Tensor) -> bool:
    """Whether it can run on a copy, to see if it changes anything, and leave no other trace."""
    if operator.namespace != "aten" or operator.overloadpacket is torch.ops.aten.set_:
        return False
    return torch.Tag.nondeterministic_seeded not in operator.tags or target.numel() == 0


def is_unchanged(after: Tensor, before: Tensor) -> bool:
    if (after.shape, after.stride()) != (before.shape, before.stride()):
        return False
    return bool(((after == before) | (after.isnan() & before.isnan())).all())


class DecodedView(Tensor):
    """The dense result of a view that cuts through blocks. It follows writes to its base, and takes none itself."""

    _dense: Tensor

    @staticmethod
    def of(values: Tensor) -> DecodedView:
        if type(values) is Tensor:  # It shares their memory, so code that wants an address gets a true one.
            view = _compat.make_subclass(DecodedView, values)
        else:
            geometry = values.shape, values.stride(), values.storage_offset()
            view = _compat.make_wrapper_subclass(DecodedView, *geometry, dtype=values.dtype, device=values.device)  # type: ignore[arg-type]
        view._dense = values
        return view

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(other, WithoutMemory) for other in types):
            return NotImplemented
        with _compat.without_subclass_functions():
            if not torch.compiler.is_compiling() and func in CHANNEL_DROPOUTS:
                return channel_dropout(func, *args, **(kwargs or {}))
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(issubclass(other, WithoutMemory) for other in types):
            return NotImplemented
        return _compat.in_dispatch(run_on_decoded, func, args, kwargs or {})

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_dense"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *facts: Any) -> DecodedView:
        return DecodedView.of(inner["_dense"])

    def _stable_hash_for_caching(self) -> str:
        return repr((self.shape, self.stride(), self.dtype, self.device, self.requires_grad))

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, source: Tensor) -> None:
        Tensor.data.__set__(self, source)  # type: ignore[attr-defined]
        self._dense = getattr(source, "_dense", source).detach()

    def tolist(self) -> Any:
        return self._dense.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._dense.clone().numpy(force=True) if force else read_only_array(self._dense)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        return dlpack_of_copy(self._dense.detach, copy, options)

    apply_ = map_ = map2_ = WithoutMemory.apply_  # type: ignore[assignment]

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._dense)

    def __format__(self, format_spec: str) -> str:
        return format(self._dense, format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._dense.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._dense.clone().requires_grad_(self.requires_grad)


def read_only_array(values: Tensor) -> Any:
    array = values.numpy()
    array.flags.writeable = False
    return array


def channel_dropout(func: Any, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not inplace or (training and p != 0):
        return func(input, p, training, inplace)
    func(torch.empty(input.shape, device="meta"), p, training)  # For its checks.
    return input


def is_view(func: Any) -> bool:
    return func.is_view or func in UNDECLARED_VIEWS


def followed_values(q: WithoutMemory, contiguous: bool = False) -> Tensor:
    """`q` decoded, into memory that each later write to `q` fills again."""
    source = q._as_it_is()

    def decode() -> list[Tensor]:
        return [source.dequantize().contiguous() if contiguous else source.dequantize()]

    values = decode()
    if has_values(values[0]):
        followers.follow(q._data, values, decode)
    return values[0]


GUARDED = (WithoutMemory, DecodedView)


def _decoded(tensor: Any) -> Tensor:
    if isinstance(tensor, WithoutMemory):
        return tensor.dequantize()
    return tensor._dense if isinstance(tensor, DecodedView) else tensor


def run_on_decoded(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if _compat.has_kernel(func, "CompositeImplicitAutograd"):
        return _compat.decompose(func, args, kwargs)
    written = written_by(func, args, kwargs)
    if any(isinstance(tensor, GUARDED) for tensor in written):
        return _run_if_it_changes_nothing(func, args, kwargs, written)
    if func.overloadpacket in STRIDED_OPERATORS and isinstance(args[0], WithoutMemory):
        raise NeedsDenseMemory(f"{func} needs dense memory, which a packed tensor lacks; call it on q.dequantize()")
    reshapes = func in (aten.view.default, _compat.aten_unsafe_view)
    aliases = is_view(func) or (reshapes and isinstance(args[0], DecodedView))
    if aliases and isinstance(args[0], WithoutMemory):
        args = (followed_values(args[0], reshapes), *args[1:])
    elif reshapes and isinstance(args[0], WithoutMemory):
        args = (args[0].dequantize().contiguous(), *args[1:])
    args, kwargs = _compat.tree_map_only(GUARDED, _decoded, (args, kwargs))
    result = func(*args, **kwargs)
    return _compat.tree_map_only(Tensor, DecodedView.of, result) if aliases else result


def _run_if_it_changes_nothing(func: Any, args: Sequence[Any], kwargs: dict[str, Any], written: list[Any]) -> Any:
    """Tries a write on copies. Where it leaves the packed values as they are, there is nothing to refuse."""
    guarded: list[Any] = [tensor for tensor in written if isinstance(tensor, GUARDED)]
    target = guarded[0]
    through_view = isinstance(target, DecodedView) or func is aten.copy_.default
    holder = target._dense if isinstance(target, DecodedView) else target._data
    if not has_values(holder) or not can_be_tried(func, target):
        raise refuse_write(func, target, through_view)

    def run_on_copies(copied: list[Tensor]) -> tuple[Any, dict[int, Tensor]]:
        copies = {id(tensor): _decoded(tensor).clone() for tensor in copied}
        given = _compat.tree_map_only(
            Tensor, lambda t: copies[id(t)] if id(t) in copies else _decoded(t), (args, kwargs)
        )
        return func(*given[0], **given[1]), copies

    result, copies = run_on_copies(written)
    if not all(is_unchanged(copies[id(tensor)], _decoded(tensor).clone()) for tensor in guarded):
        raise refuse_write(func, target, through_view)
    if len(guarded) < len(written):  # The dense ones are still to be written.
        result, copies = run_on_copies(guarded)
    originals = {id(copies[id(tensor)]): tensor for tensor in guarded}
    return _compat.tree_map_only(Tensor, lambda t: originals.get(id(t), t), result)


class _Decode(torch.autograd.Function):
    """A packed tensor as a `DecodedView`, through which gradients pass."""

    generate_vmap_rule = True

    @staticmethod
    def forward(q: WithoutMemory) -> Tensor:
        return DecodedView.of(followed_values(q))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return grad


def call_function(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls a torch function, which may treat its input as dense.

    Some, such as dropout, write to an `empty_like` or a `clone` of it. Others, such as stft, restride it.
    """
    try:
        return func(*args, **kwargs)
    except RefusedWrite as refusal:
        if any(leaf is refusal.target for leaf in _compat.tree_leaves((args, kwargs))):
            raise
    except NeedsDenseMemory:
        if "as_strided" in getattr(func, "__name__", ""):
            raise
    # Both work on a decoded input, and a write to the input itself is still refused.
    args, kwargs = _compat.tree_map_only(WithoutMemory, _Decode.apply, (args, kwargs))
    return func(*args, **kwargs)
