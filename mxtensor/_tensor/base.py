"""The base class of the tensor types: its fields, and the way in for every torch operation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from mxtensor import _compat
from mxtensor._formats import FLOAT_DTYPES, FORMATS, Format
from mxtensor._layouts import CANONICAL, Packed
from mxtensor._ops import casts
from mxtensor._ops.library import check_not_freed
from mxtensor._tensor import fallback, followers, input_scales
from mxtensor._tensor.pointers import WithoutMemory, has_values

Handler = Callable[..., Any]
_Handler = TypeVar("_Handler", bound=Handler)

# Handlers take the operation's own arguments, and return NotImplemented to pass it on: from a
# function to the dispatcher, and from an operator to the dense fallback.
FUNCTION_HANDLERS: dict[object, Handler] = {}
OPERATOR_HANDLERS: dict[object, Handler] = {}


def handles(*targets: object) -> Callable[[_Handler], _Handler]:
    """Registers a handler for Python-level torch functions, operator overloads, or operators by name."""

    def register(handler: _Handler) -> _Handler:
        for target in targets:
            table = OPERATOR_HANDLERS if isinstance(target, (_compat.OpOverload, str)) else FUNCTION_HANDLERS
            table[target] = handler
        return handler

    return register


class Parts(NamedTuple):
    """The tensors inside. Each has the logical dimensions in order, with the blocked one moved last."""

    data: Tensor
    scale: Tensor
    # The outer scale: one float32 a row, so that slicing, joining and copying rows never round again.
    global_scale: Tensor | None = None
    input_scale: Tensor | None = None  # The static outer scale of activations.

    def map(self, function: Callable[[Tensor], Tensor]) -> Parts:
        return Parts(*[None if part is None else function(part) for part in self])  # type: ignore[arg-type]

    def present(self) -> list[Tensor]:
        return [part for part in self if part is not None]


PART_NAMES = tuple(f"_{name}" for name in Parts._fields)


class Spec(NamedTuple):
    """The facts that are not tensors. Plain values, since torch.compile guards on them."""

    format: str
    axis: int
    scale_rule: str
    activations: str | None = None
    layout: str = CANONICAL
    # A view may share its rows' global scales, or its last block, with values outside it.
    shares_rows: bool = False
    read_only: bool = False


class BlockScaledTensor(WithoutMemory):
    """Packed elements and block scales that behave as the dense tensor they decode to."""

    _scale: Tensor
    _global_scale: Tensor | None
    _input_scale: Tensor | None
    _spec: Spec
    _classes: ClassVar[dict[str, type[BlockScaledTensor]]] = {}  # By format. Users' subclasses are never entered.

    def __init_subclass__(cls, two_level: bool | None = None) -> None:
        """`two_level`, which subclasses once had to give, is ignored."""

    def __new__(cls, source: Any = None, requires_grad: bool = False, *, _fields: Any = None) -> BlockScaledTensor:
        """A parameter of this class with `source`'s bytes. accelerate rebuilds parameters this way."""
        if _fields is not None:
            parts, spec, shape, dtype = _fields
            return cls._wrap(Parts(*parts), Spec(*spec), shape, dtype)
        if not isinstance(source, BlockScaledTensor):
            raise TypeError(f"make a {cls.__name__} with mxtensor.quantize or {cls.__name__}.from_parts")
        return torch.nn.Parameter(source.as_subclass(cls), requires_grad)  # type: ignore[return-value]

    def as_subclass(self, cls: Any) -> Any:
        if not issubclass(cls, BlockScaledTensor):
            raise TypeError(f"a packed tensor has no dense memory to make a {cls.__name__} of; use q.dequantize()")
        return cls._wrap(self._parts, self._spec, self.shape, self.dtype, self.stride())

    @classmethod
    def _wrap(
        cls, parts: Parts, spec: Spec, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None
    ) -> BlockScaledTensor:
        """The one constructor. `strides` are those that a dense tensor would have; no kernel reads them."""
        if not issubclass(cls, BlockScaledTensor._classes[spec.format]):
            cls = BlockScaledTensor._classes[spec.format]
        if torch.compiler.is_dynamo_compiling():  # It puts a call of the class in the graph, but cannot trace further.
            return cls(_fields=(tuple(parts), tuple(spec), tuple(shape), dtype))
        self = _compat.make_wrapper_subclass(cls, shape, strides=strides, dtype=dtype, device=parts.data.device)  # type: ignore[arg-type]
        _compat.forbid_data_ptr(self)  # See pointers.py.
        self._hold(parts, spec)
        return self

    def _hold(self, parts: Parts, spec: Spec) -> None:
        self._data, self._scale, self._global_scale, self._input_scale = parts
        self._spec = spec
        takes_scale = spec.activations is not None and FORMATS[spec.activations].has_outer_scale
        if takes_scale and parts.input_scale is None and type(parts.data) is Tensor:
            input_scales.await_scale(self)

    @property
    def _parts(self) -> Parts:
        return Parts(self._data, self._scale, self._global_scale, self._input_scale)

    @property
    def _packed(self) -> Packed:
        spec = self._spec
        length = self.shape[spec.axis]
        return Packed(self._data, self._scale, self._global_scale, FORMATS[spec.format], length, spec.layout)

    def _replace(self, parts: Parts | None = None, like: Tensor | None = None, **changes: Any) -> BlockScaledTensor:
        """This tensor with other parts or facts, and the shape, strides and dtype of `like`."""
        like = self if like is None else like
        spec = self._spec._replace(**changes) if changes else self._spec
        return self._wrap(parts or self._parts, spec, like.shape, like.dtype, like.stride())

    def _as_it_is(self) -> BlockScaledTensor:
        return self._replace()

    def _arranged(self, layout: str) -> BlockScaledTensor:
        """This tensor in `layout`. A rearranged one is read-only, since only its codes are shared."""
        if layout == self._spec.layout:
            return self
        check_not_freed(self._scale)
        parts = self._parts._replace(scale=self._packed.arranged(layout).scale)
        return self._replace(parts, layout=layout, read_only=True)

    def _twin(self) -> Tensor:
        """A meta tensor that works out an operation's shape, strides and errors as torch would."""
        return torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta")

    def _is_finite(self) -> bool:
        """Whether no scale code or element stands for NaN or infinity."""
        scale, element = self.format.scale, self.format.element
        if not has_values(self._data) or self.numel() == 0:
            return True
        if scale.is_coded and (self._scale & scale.nan_code).max() == scale.nan_code:
            return False
        return not element.dtype.is_floating_point or not _has_code_above(self._data, element.max_code)

    @property
    def format(self) -> Format:
        return FORMATS[self._spec.format]

    @property
    def axis(self) -> int:
        """The blocked axis, counted from zero."""
        return self._spec.axis

    @property
    def activations(self) -> Format | None:
        """The format that products quantize their dense operand to, if any."""
        name = self._spec.activations
        return None if name is None else FORMATS[name]

    @property
    def qdata(self) -> Tensor:
        """The elements in canonical order, padded to `format.padding` and packed along `axis`."""
        return self._data.view(self.format.element.dtype).movedim(-1, self.axis)

    @property
    def scale(self) -> Tensor:
        """The block scales in canonical order, one for each block along `axis`."""
        scale = self._arranged(CANONICAL)._scale.view(self.format.scale.dtype).movedim(-1, self.axis)
        return scale if self._spec.layout == CANONICAL else fallback.DecodedView.of(scale)  # A copy takes no writes.

    @property
    def global_scale(self) -> Tensor | None:
        """NVFP4's multiplier: a scalar, one for each matrix of a stack, or one a row. It broadcasts."""
        return compact_scale(self._global_scale, self.axis) if self.format.has_global_scale else None

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes that the packed form takes in memory."""
        return sum(part.nbytes for part in self._parts.present())

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The dense values, by default in this tensor's dtype."""
        dtype = self.dtype if dtype is None else dtype
        if not dtype.is_floating_point:
            raise TypeError(f"cannot dequantize to {dtype}; choose a floating dtype")
        dense = casts.unpack(self._packed, dtype if dtype in FLOAT_DTYPES else torch.float32)
        dense = dense.to(dtype).movedim(-1, self._spec.axis)
        return dense.contiguous() if self.is_contiguous() else dense

    def tolist(self) -> list[Any]:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if force:
            return self.dequantize().numpy(force=True)
        return fallback.read_only_array(fallback.followed_values(self))  # Callers expect it to share our memory.

    def share_memory_(self) -> BlockScaledTensor:
        check_not_freed(*self._parts)
        for part in self._parts.present():
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self._data.is_shared()

    def __repr__(self) -> str:  # type: ignore[override]
        facts = [self._spec.format, f"shape={tuple(self.shape)}", f"axis={self.axis}", f"dtype={self.dtype}"]
        if self._spec.activations:
            facts.append(f"activations={self._spec.activations}")
        if self.device.type != "cpu":
            facts.append(f"device='{self.device}'")
        return f"{type(self).__name__}({', '.join(facts)})"

    def __format__(self, format_spec: str) -> str:
        return format(repr(self), format_spec)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return [name for name in PART_NAMES if getattr(self, name) is not None], (self.dtype, *self._spec)

    def _stable_hash_for_caching(self) -> str:
        """What keys torch.compile's cache on disk."""
        geometry = [(t.shape, t.stride(), t.dtype, t.device) for t in (self, *self._parts.present())]
        return repr((geometry, self._spec, self.requires_grad))

    @classmethod
    def __tensor_unflatten__(
        cls, inner: dict[str, Tensor], facts: tuple[Any, ...], shape: Sequence[int], strides: Sequence[int] | None
    ) -> BlockScaledTensor:
        parts = Parts(*[inner.get(name) for name in PART_NAMES])  # type: ignore[arg-type]
        return cls._wrap(parts, Spec(*facts[1:]), shape, facts[0], strides)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with _compat.without_subclass_functions():
            # Tracers take the complete path, through the dispatcher.
            if torch.compiler.is_compiling():
                return func(*args, **kwargs)
            if func in FUNCTION_HANDLERS:
                result = FUNCTION_HANDLERS[func](*args, **kwargs)
                if result is not NotImplemented:
                    return result
            return fallback.call_function(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with _compat.without_subclass_functions():
            return _compat.in_dispatch(_dispatch, func, args, kwargs or {})


def _has_code_above(codes: Tensor, magnitude: int) -> bool:
    """Of either sign, without a copy."""
    return bool(codes.view(torch.int8).max() > magnitude or codes.max() > 0x80 | magnitude)


def _dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    handler = OPERATOR_HANDLERS.get(func) or OPERATOR_HANDLERS.get(func.name())
    is_view = fallback.is_view(func)
    if not is_view:
        _check_operands((*args, *kwargs.values()))
    if handler is None:
        result = NotImplemented
    elif is_view and has_values(args[0]._data):
        result = _linked_view(handler, args[0], args[1:], kwargs)
    else:
        result = handler(*args, **kwargs)
    return fallback.run_on_decoded(func, args, kwargs) if result is NotImplemented else result


def _linked_view(handler: Handler, base: BlockScaledTensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Takes a view whose parts show each write to the base: in their version, and in their bytes if they are copies."""
    with _compat.linking_views():
        result = handler(base, *args, **kwargs)
        if isinstance(result, BlockScaledTensor) and not result._spec.read_only:  # It copied nothing.
            return result
        if copies := _copied_parts(result, base):
            source = base._as_it_is()
            codes = [view._data for view in _views(result) if any(view._data is copy for copy in copies)]
            followers.follow(base._data, copies, lambda: _copied_parts(handler(source, *args, **kwargs), source), codes)
    return result


def _views(result: Any) -> list[BlockScaledTensor]:
    return [view for view in (result if isinstance(result, list) else [result]) if isinstance(view, BlockScaledTensor)]


def _copied_parts(result: Any, base: BlockScaledTensor) -> list[Tensor]:
    return [
        part
        for view in _views(result)
        if view._spec.read_only
        for part, source in zip(view._parts, base._parts, strict=True)
        if part is not None and not _compat.is_alias_of(part, source)
    ]


def _check_operands(values: Sequence[Any]) -> None:
    for value in values:
        if isinstance(value, BlockScaledTensor):
            check_not_freed(*value._parts)
        elif isinstance(value, Tensor):
            check_not_freed(value)
        elif isinstance(value, (list, tuple)):
            _check_operands(value)


def compact_scale(per_row: Tensor | None, axis: int) -> Tensor | None:
    """A scale that is stored for each row, in the fewest values that broadcast to the tensor."""
    if per_row is None:
        return None
    check_not_freed(per_row)
    per_row = per_row.movedim(-1, axis)
    if not has_values(per_row) or per_row.numel() == 0:
        return per_row
    per_matrix = per_row[..., :1, :1] if per_row.dim() > 1 else per_row[:1]
    if not torch.equal(per_matrix.expand_as(per_row), per_row):
        return per_row.clone()
    return per_matrix.clone() if per_row.dim() > 2 else per_matrix.reshape(()).clone()
