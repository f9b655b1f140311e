"""Registration, and the checks that every operator makes before a kernel sees a pointer."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from mxtensor import _compat
from mxtensor._formats import FLOAT_DTYPES, Format
from mxtensor._layouts import CANONICAL, LAYOUTS, row_bytes

LIBRARY = torch.library.Library("mxtensor", "DEF")
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# A view of a null storage has its offset for an address. One above this is real, which one cheap call can tell.
BEYOND_ANY_OFFSET = 1 << 40


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    name, _, overload = schema.partition("(")[0].partition(".")
    operator = getattr(getattr(torch.ops.mxtensor, name), overload or "default")
    LIBRARY.impl(operator, guarded(operator, run), "CompositeExplicitAutograd")
    torch.library.register_fake(operator, fake, lib=LIBRARY)
    return operator


def guarded(operator: Any, run: Callable[..., Any]) -> Callable[..., Any]:
    """`run`, for tensors that have memory. A storage can be freed between two calls, so this is never cached."""
    is_tensor = [
        argument.type.isSubtypeOf(torch.OptionalType.ofTensor()) for argument in _compat.schema_of(operator).arguments
    ]

    def checked(*arguments: Any) -> Any:
        if not have_memory(*compress(arguments, is_tensor)):
            raise RuntimeError(f"{operator} got a tensor that only stands in for values; pass one that holds them")
        return run(*arguments)

    return checked


def have_memory(*tensors: Tensor | None) -> bool:
    """Whether a kernel can read them all. False for a stand-in, such as a meta tensor. A freed storage raises."""
    for tensor in tensors:
        if tensor is not None and tensor.data_ptr() < BEYOND_ANY_OFFSET and not _has_memory(tensor):
            return False
    return True


def _has_memory(tensor: Tensor) -> bool:
    if tensor.is_meta:
        return False
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise RuntimeError(
            f"the storage of a {tensor.dtype} tensor of shape {tuple(tensor.shape)} has been freed, as sharding "
            "and offloading do between uses; gather or load it before this call"
        )
    return not tensor.numel() or tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize


def check_not_freed(*values: object) -> None:
    """For values on their way to torch's own kernels, some of which read a freed storage unchecked."""
    if torch.compiler.is_compiling():
        return
    for value in values:
        if isinstance(value, Tensor) and type(value) in PLAIN_TYPES and _compat.has_storage(value):
            if not value.is_nested:
                have_memory(value)


def shorten_inference(operator: Any, run: Callable[..., Any]) -> None:
    """Lets plain tensors under `no_grad` reach `run` in one trip through the dispatcher.

    A registered gradient adds a second trip, and a compiled model pays for it in every layer.
    """
    keys = _compat.DispatchKey
    for backend, autograd in ((keys.CPU, keys.AutogradCPU), (keys.CUDA, keys.AutogradCUDA)):
        plain = _compat.DispatchKeySet(backend).add(autograd).raw_repr()
        kernel = partial(_run_if_plain, guarded(operator, run), plain, torch.library.get_kernel(operator, autograd))
        LIBRARY.impl(operator, kernel, autograd.name, with_keyset=True)


def _run_if_plain(run: Callable[..., Any], plain: int, general: Any, keyset: Any, *arguments: Any) -> Any:
    if keyset.raw_repr() == plain and not torch.is_grad_enabled():
        return run(*arguments)
    return general.call_boxed(keyset, *arguments)


def contiguous_rows(part: Tensor) -> Tensor:
    return part if part.stride()[-1] == 1 else part.contiguous()


def check_float(dtype: torch.dtype, role: str) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{role} must be float32, bfloat16 or float16, not {dtype}; convert it with .float()")


def check_devices(*tensors: Tensor | None) -> None:
    devices = {tensor.device for tensor in tensors if tensor is not None}
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"the operands are on different devices, {names}; move them to one with .to()")


def check_part(role: str, part: Tensor | None, shape: Sequence[int], dtype: torch.dtype) -> None:
    if part is None or part.dtype != dtype or tuple(part.shape) != tuple(shape):
        found = "none" if part is None else f"{part.dtype} of shape {tuple(part.shape)}"
        raise ValueError(f"{role} must be {dtype} of shape {tuple(shape)}, but got {found}")


def check_global_scale(format: Format, global_scale: Tensor | None, rows: Sequence[int]) -> None:
    if format.has_outer_scale:
        check_part(f"the {format} global scale", global_scale, (*rows, 1), torch.float32)
    elif global_scale is not None:
        raise ValueError(f"{format} has no global scale; leave it out, or use nvfp4")


def check_layout(layout: str, format: Format, rows: Sequence[int]) -> None:
    if layout not in LAYOUTS or not LAYOUTS[layout].holds(format, rows):
        raise ValueError(f"a layout is {CANONICAL!r} or, for matrices with scale bytes, 'swizzled'; got {layout!r}")


def check_packed(
    data: Tensor,
    scale: Tensor | None,
    global_scale: Tensor | None,
    format: Format,
    length: int,
    layout: str = CANONICAL,
) -> None:
    rows = data.shape[:-1]
    if length < 0:
        raise ValueError(f"the length of the blocked axis cannot be {length}")
    check_layout(layout, format, rows)
    check_part(f"{format} data for {length} values a row", data, (*rows, row_bytes(format, length)), torch.uint8)
    check_part(f"the {format} scales", scale, LAYOUTS[layout].scale_shape(format, rows, length), format.scale.storage)
    check_global_scale(format, global_scale, rows)
    check_devices(data, scale, global_scale)
