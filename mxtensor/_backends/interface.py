"""What a kernel is asked, and what it is handed.

Each operation has one signature. Inputs may have any strides, except that packed bytes are
contiguous along their last axis; results are contiguous.

    quantize(x, format, rule, global_scale, layout) -> (data, scale)    blocks along the last axis
    dequantize(packed, dtype) -> Tensor                                 canonical layout
    row_maxima(x) -> Tensor                                             finite, float32, (..., 1)
    product(Product) -> Tensor
    finish(sums, Epilogue, offsets) -> Tensor                           a step of the vendor's product

`training` has two more. The `sums` of `finish` are contiguous, float32 or bfloat16, with a multiple of 8 columns.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxtensor._formats import FLOAT_DTYPES, FORMATS, Format
from mxtensor._layouts import CANONICAL, LAYOUTS, SWIZZLED, Packed


@dataclass(frozen=True)
class Device:
    """All that selection may know of a device, so that tests can describe cards they do not have."""

    type: str
    index: int = 0
    arch: str = ""  # "sm_90" or "gfx942"; empty off the GPU.
    processors: int = 0
    shared_memory: int = 0  # Bytes that one block may opt in to.
    name: str = ""  # Such as "NVIDIA H200", which differs from an H100 only in its memory.

    @property
    def capability(self) -> int:
        """90 for sm_90; 0 on anything but an NVIDIA GPU."""
        return int(self.arch[3:]) if self.arch.startswith("sm_") else 0

    @property
    def is_sm100_family(self) -> bool:
        return self.capability // 10 == 10

    def __str__(self) -> str:
        return f"{self.type}:{self.index} ({self.arch})" if self.arch else self.type


# Filled as devices are met. A test may enter a card for the CPU or the meta device.
DESCRIPTIONS: dict[torch.device, Device] = {}


def describe_device(device: torch.device) -> Device:
    return DESCRIPTIONS.get(device) or DESCRIPTIONS.setdefault(device, _inspect(device))


def _inspect(device: torch.device) -> Device:
    if device.type != "cuda":
        return Device(device.type, device.index or 0)
    card = torch.cuda.get_device_properties(device)
    arch = card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    shared_memory = getattr(card, "shared_memory_per_block_optin", 0) or card.shared_memory_per_block
    return Device("cuda", device.index or 0, arch, card.multi_processor_count, shared_memory, card.name)


@dataclass(frozen=True)
class Problem:
    """One call, without its data. Casts have `rows` by `depth` values."""

    operation: str
    device: Device
    format: Format | None  # Of the cast, or of a product's right operand.
    dtype: torch.dtype | None  # Of the dense operand; None where a product's left one is packed.
    rows: int
    depth: int
    layout: str = CANONICAL
    rule: str | None = None
    columns: int = 0
    out_dtype: torch.dtype | None = None
    a_format: Format | None = None  # The left operand is in this format, or is to be quantized to it.
    groups: int | None = None  # None unless the product is grouped.
    across: bool = False  # For a cast, whether the values of a block lie apart, as in a transposed matrix.
    has_bias: bool = False
    options: tuple[str, ...] = ()  # Whatever else chooses the code that runs, for the operation's example to follow.


BIAS_BY_ROW = "bias by row"
OUTER_SCALES = "outer scales"


def cast_problem(operation: str, x: Tensor, format: Format | None = None, **more: Any) -> Problem:
    rows, depth = math.prod(x.shape[:-1]), x.shape[-1]
    across = depth > 1 and x.stride(-1) != 1
    return Problem(operation, describe_device(x.device), format, x.dtype, rows, depth, across=across, **more)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def as_stack(tensor: Tensor) -> Tensor:
    """(matrices, rows, length), without a copy up to three dimensions."""
    shape = (1, 1, *tensor.shape)
    return tensor.reshape(math.prod(shape[:-2]), *shape[-2:])


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous and on a 16-byte boundary, as GPU kernels and libraries assume. Only an odd view is copied."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class Epilogue(NamedTuple):
    """`alpha * sums * row_scale * column_scale + beta * bias`, in float32 or wider, narrowed once to `out_dtype`.

    `bias` has a float dtype and broadcasts to the result; a kernel gets None where `beta` is zero. The scales are
    outer scales that are not yet in the sums. A `Product` comes without them, and its kernel adds those it left out.
    """

    out_dtype: torch.dtype
    bias: Tensor | None = None
    alpha: float = 1.0
    beta: float = 1.0
    row_scale: Tensor | None = None  # (rows, 1)
    column_scale: Tensor | None = None  # (columns, 1), or (groups, columns, 1) with offsets

    @property
    def is_scaled(self) -> bool:
        return self.row_scale is not None or self.column_scale is not None

    @property
    def changes_values(self) -> bool:
        return self.is_scaled or self.bias is not None or self.alpha != 1


def group_of_each(count: int, ends: Tensor) -> Tensor:
    """The group of each of `count` positions; `len(ends)` for those past the last end."""
    return torch.searchsorted(ends, torch.arange(count, dtype=ends.dtype, device=ends.device), right=True)


def finish(sums: Tensor, e: Epilogue, offsets: Tensor | None = None) -> Tensor:
    """The definition. It takes both scales or neither, may overwrite `sums`, and zeroes rows past the last offset."""
    values = sums.to(torch.promote_types(sums.dtype, torch.float32)) if e.changes_values else sums
    groups = None if offsets is None else group_of_each(len(values), offsets)
    if e.row_scale is not None and e.column_scale is not None:
        columns = e.column_scale[..., 0]
        columns = columns if groups is None else columns[groups.clamp(max=len(columns) - 1)]
        # The smaller factor first: then nothing overflows unless the result does.
        values.mul_(torch.minimum(e.row_scale, columns)).mul_(torch.maximum(e.row_scale, columns))
    if e.alpha != 1:
        values *= e.alpha
    if e.bias is not None:
        values.add_(e.bias, alpha=e.beta)
    if groups is not None and offsets is not None:
        values.masked_fill_((groups == len(offsets))[:, None], 0)
    return values.to(e.out_dtype)


class Product(NamedTuple):
    """`a @ b.T`, summed in float32 and finished by `epilogue`.

    `a` is (rows, depth): dense, or packed in canonical order. A dense `a` with `a_format` set is
    quantized first, by that format's default rule; its outer scale is `a_global`, (rows, 1), or else
    a dynamic one for each row. `b` is (columns, depth), blocked along depth. With `across`
    it is (depth, columns), blocked along columns, and the product is `a @ b`.

    With `offsets`, int32 (groups,), `b` is a stack and rows `offsets[g - 1]` to `offsets[g]` meet
    `b[g]`. Rows past the last offset give zeros. Offsets are checked only on the CPU, so a GPU
    kernel must stay inside its tensors whatever they hold.

    `settings` are of the type that the kernel's `Kernel.settings` gives. Without them it chooses its own.
    """

    a: Tensor | Packed
    b: Packed
    epilogue: Epilogue
    offsets: Tensor | None = None
    across: bool = False
    a_format: Format | None = None
    a_global: Tensor | None = None
    settings: Any = None

    @property
    def columns(self) -> int:
        return self.b.length if self.across else self.b.data.shape[-2]

    def problem(self) -> Problem:
        a, b, bias = self.a, self.b, self.epilogue.bias
        is_packed = isinstance(a, Packed)
        shape = (*a.data.shape[:-1], a.length) if isinstance(a, Packed) else a.shape
        return Problem(
            "product",
            describe_device(b.data.device),
            b.format,
            None if is_packed else a.dtype,  # type: ignore[union-attr]
            math.prod(shape[:-1]),
            shape[-1],
            b.layout,
            columns=self.columns,
            out_dtype=self.epilogue.out_dtype,
            a_format=a.format if isinstance(a, Packed) else self.a_format,
            groups=None if self.offsets is None else self.offsets.shape[0],
            across=self.across,
            has_bias=bias is not None,
            options=(BIAS_BY_ROW,) if bias is not None and bias.dim() == 2 and len(bias) > 1 else (),
        )


# Runs one product again on `a`; b's data, scale and global scale; and `bias`, `offsets` and `a_global`.
# Each must have the shape, dtype and device that it had then, and all but a dense `a` the same strides.
Repeat = Callable[[Any, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None], Tensor]


class Accepts(NamedTuple):
    """The operands that a kernel takes. Whatever is not listed is declined, so a new format needs no branch here."""

    formats: tuple[Format, ...]  # Of a cast, or of a product's weight.
    layouts: tuple[str, ...] = (CANONICAL, SWIZZLED)
    activations: tuple[Format, ...] | None = None  # Of a quantized left operand, where they differ from `formats`.
    dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES  # Of dense operands and results.

    def declines(self, problem: Problem) -> str | None:
        lists: tuple[tuple[str, object, Sequence[object]], ...] = (
            ("format", problem.format, self.formats),
            ("activation format", problem.a_format, self.formats if self.activations is None else self.activations),
            ("layout", problem.layout, self.layouts),
            ("dtype", problem.dtype, self.dtypes),
            ("result dtype", problem.out_dtype, self.dtypes),
        )
        for role, given, listed in lists:
            if given is not None and given not in listed:
                return f"the {role} is {given}, and it takes {', '.join(map(str, listed)) or 'none'}"
        return None


# The formats with a scale byte for each block of a row, which the general kernels are written for.
BYTE_SCALED = Accepts(
    tuple(map(Format.named, ("mxfp8", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4", "mxint8", "nvfp4")))
)
EVERYTHING = Accepts(tuple(FORMATS.values()), tuple(LAYOUTS), dtypes=(*FLOAT_DTYPES, torch.float64))


@dataclass(frozen=True)
class Kernel:
    name: str  # "<backend>.<kernel>"
    operation: str
    accepts: Accepts
    # Why it cannot run a problem whose operands it accepts, such as for the device or the sizes; or None.
    limits: Callable[[Problem], str | None]
    run: Callable[..., Any]
    # A product kernel that flattens the leading dimensions of a dense `a` itself, which saves two views.
    takes_any_rank: bool = False
    # The layout in which a product kernel reads its weight fastest. It accepts the other too.
    layout: Callable[[Device], str] = lambda device: CANONICAL
    # Works out all of a product's call but its addresses, where it can. That is most of a small product's time.
    prepare: Callable[[Product], Repeat | None] = lambda product: None
    # The launch settings that a product kernel would choose, as a NamedTuple of plain values. Given the same ones,
    # it runs the same binary on a smaller problem of that kind.
    settings: Callable[[Problem], Hashable] = lambda problem: None
    # Others that are worth timing against them.
    candidates: Callable[[Problem], Sequence[Hashable]] = lambda problem: ()

    @property
    def backend(self) -> str:
        return self.name.partition(".")[0]

    def declines(self, problem: Problem) -> str | None:
        return self.accepts.declines(problem) or self.limits(problem)
