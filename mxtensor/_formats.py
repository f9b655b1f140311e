"""What the bits mean: frozen descriptions, with every limit derived."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import torch

SCALE_RULES = ("floor", "rceil", "even", "ceil", "search")
SEARCH_ERROR_LIMIT = 8191  # In units of `search_unit`: 32 squares of it still fit an int32.
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Element:
    """A sign, an exponent and a mantissa; or, with no exponent bits, a two's complement fraction."""

    name: str
    exponent_bits: int
    mantissa_bits: int
    bits: int
    max_code: int  # Magnitudes above it are infinite or NaN.
    dtype: torch.dtype = torch.uint8
    has_infinity: bool = False

    @property
    def is_integer(self) -> bool:
        return self.exponent_bits == 0

    @property
    def min_exponent(self) -> int:
        """The exponent of the lowest normal binade, whose step the subnormals share."""
        return 0 if self.is_integer else 2 - 2 ** (self.exponent_bits - 1)

    @property
    def max_exponent(self) -> int:
        return math.frexp(self.max)[1] - 1

    @property
    def max(self) -> float:
        return self.values[self.max_code]

    @cached_property
    def values(self) -> tuple[float, ...]:
        """The value of every code."""
        half = 2 ** (self.bits - 1)
        magnitudes = [self._magnitude(code) for code in range(half)]
        if self.is_integer:
            return (*magnitudes, *(value - 2 for value in magnitudes))
        return (*magnitudes, *(-value for value in magnitudes))

    def _magnitude(self, code: int) -> float:
        if code > self.max_code:
            return math.inf if self.has_infinity and code == self.max_code + 1 else math.nan
        binade = max((code >> self.mantissa_bits) - 1, 0)
        steps = code - (binade << self.mantissa_bits)
        return math.ldexp(steps, binade + self.min_exponent - self.mantissa_bits)


@dataclass(frozen=True)
class Scale:
    """The type of a block's scale: a one-byte code, a float32, or nothing."""

    name: str
    values: tuple[float, ...]
    nan_code: int
    dtype: torch.dtype
    bits: int = 8

    @property
    def is_coded(self) -> bool:
        """Whether it is an index into `values`. Such a scale is chosen by a rule, and marks a block as NaN."""
        return bool(self.values)

    @property
    def is_relative(self) -> bool:
        """Whether its range is so narrow that it needs an outer scale."""
        return self.dtype == E4M3.dtype

    @property
    def storage(self) -> torch.dtype:
        return torch.uint8 if self.is_coded else self.dtype


E2M1 = Element("e2m1", 2, 1, bits=4, max_code=0x07)
E2M3 = Element("e2m3", 2, 3, bits=6, max_code=0x1F)
E3M2 = Element("e3m2", 3, 2, bits=6, max_code=0x1F)
E4M3 = Element("e4m3", 4, 3, bits=8, max_code=0x7E, dtype=torch.float8_e4m3fn)
E5M2 = Element("e5m2", 5, 2, bits=8, max_code=0x7B, dtype=torch.float8_e5m2, has_infinity=True)
INT8 = Element("int8", 0, 6, bits=8, max_code=0x7F, dtype=torch.int8)

E8M0_SCALE = Scale("e8m0", (*(2.0**e for e in range(-127, 128)), math.nan), 0xFF, torch.float8_e8m0fnu)
E4M3_SCALE = Scale("e4m3", E4M3.values, 0x7F, torch.float8_e4m3fn)
FLOAT32_SCALE = Scale("float32", (), 0, torch.float32, bits=32)
NO_SCALE = Scale("none", (), 0, torch.uint8, bits=0)


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    """A block-scaled number format. Get one with `Format.named`; it compares equal to its name."""

    name: str
    element: Element
    scale: Scale
    block: int  # The values of a row that share a block scale; 1 where there is none.
    default_rule: str
    block_rows: int = 1  # The rows that share it.
    outer_scale: str | None = None  # A float32 over the block scales, by default for each "row" or "matrix".
    default_method: str = "rtn"

    def __post_init__(self) -> None:
        if self.scale.is_relative and self.outer_scale is None:
            object.__setattr__(self, "outer_scale", "matrix")

    @staticmethod
    def named(format: str | Format) -> Format:
        """The format with this name, in any letter case."""
        if not isinstance(format, (str, Format)):
            raise TypeError(f"a format is a name such as 'nvfp4' or a Format, not {format!r}")
        known = FORMATS.get(str(format).lower())
        if known is None:
            raise ValueError(f"unknown format {str(format)!r}; choose from {', '.join(FORMATS)}")
        if isinstance(format, Format) and format != known:
            raise ValueError(f"this Format differs from the built-in {known}; custom formats have no kernels")
        return known

    @property
    def block_shape(self) -> tuple[int, int]:
        """The rows and columns that share a block scale."""
        return self.block_rows, self.block

    @property
    def has_outer_scale(self) -> bool:
        """Whether a float32 scales whole rows. Activations in such a format can take a static one."""
        return self.outer_scale is not None

    @property
    def has_global_scale(self) -> bool:
        """Whether it has two levels: block scales, and an outer scale over them."""
        return self.scale.is_relative

    @property
    def largest(self) -> float:
        """The largest value under a float32 scale of 1."""
        return self.element.max * (E4M3.max if self.scale.is_relative else 1)

    @property
    def padding(self) -> int:
        """Rows are stored padded to a multiple of this many values."""
        return self.block if self.scale.is_coded else 1

    @property
    def scale_rules(self) -> tuple[str, ...]:
        """The ways to round its scales. A float32 one is simply the nearest."""
        return SCALE_RULES if self.scale.is_coded else ("even",)

    @property
    def bits_per_value(self) -> float:
        """With its block scales, as a file holds them, and without the outer scale."""
        return self.element.bits + self.scale.bits / math.prod(self.block_shape)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Format):
            return self is other or self._definition() == other._definition()
        return self.name == other

    def _definition(self) -> tuple[object, ...]:
        return self.name, self.element, self.scale.name, self.block_shape, self.default_rule, self.outer_scale

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[object, ...]:
        return Format.named, (self.name,)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"Format.named({self.name!r})"


# `even` suits elements whose largest value has a full mantissa. E4M3's does not, and gradients in
# either 8-bit float must never clip, so those round their scales up.
MXFP8 = Format("mxfp8", E4M3, E8M0_SCALE, 32, "rceil")
MXFP8_E5M2 = Format("mxfp8_e5m2", E5M2, E8M0_SCALE, 32, "rceil")
MXFP6_E2M3 = Format("mxfp6_e2m3", E2M3, E8M0_SCALE, 32, "even")
MXFP6_E3M2 = Format("mxfp6_e3m2", E3M2, E8M0_SCALE, 32, "even")
MXFP4 = Format("mxfp4", E2M1, E8M0_SCALE, 32, "even")
MXINT8 = Format("mxint8", INT8, E8M0_SCALE, 32, "even")
NVFP4 = Format("nvfp4", E2M1, E4M3_SCALE, 16, "even", outer_scale="matrix", default_method="search")
FP8 = Format("fp8", E4M3, NO_SCALE, 1, "even", outer_scale="row")
FP8_TENSOR = Format("fp8_tensor", E4M3, NO_SCALE, 1, "even", outer_scale="matrix")
FP8_BLOCK = Format("fp8_block", E4M3, FLOAT32_SCALE, 128, "even", block_rows=128)

MX_FORMATS = (MXFP8, MXFP8_E5M2, MXFP6_E2M3, MXFP6_E3M2, MXFP4, MXINT8)
FP8_FORMATS = (FP8, FP8_TENSOR, FP8_BLOCK)
# Exported programs store a format's position here, so only append.
FORMATS = {f.name: f for f in (*MX_FORMATS, NVFP4, *FP8_FORMATS)}


def takes_static_scale(activations: Format | None) -> bool:
    return activations is not None and activations.has_outer_scale


def resolve_rule(format: Format, rule: str | None) -> str:
    if rule is None:
        return format.default_rule
    if not isinstance(rule, str) or rule.lower() not in SCALE_RULES:
        raise ValueError(f"unknown scale rule {rule!r}; choose from {', '.join(SCALE_RULES)}")
    if rule.lower() not in format.scale_rules:
        raise ValueError(f"{format}'s float32 scales leave nothing for {rule!r} to choose; leave it out")
    return rule.lower()


def rule_addend(element: Element, rule: str) -> int:
    """What to add to a float32's bits so that it carries into the exponent where `rule` rounds up."""
    max_mantissa = int((element.max / 2.0**element.max_exponent - 1) * 2**23)
    return {
        "floor": 0,
        "rceil": 0x7FFFFF - max_mantissa,
        "even": 1 << (22 - element.mantissa_bits),
        "ceil": 0x7FFFFF,
    }[rule]


def search_offsets(format: Format) -> range:
    """The scale codes that `search` tries, counted from the choice of `even`.

    NVFP4's put a block's maximum anywhere from about 7 down to 3.3, which takes in both 6 and 4.
    """
    return range(-2, 8) if format.has_global_scale else range(-1, 2)


def search_unit(element: Element) -> float:
    """`search` counts errors in whole 1024ths of the widest step, so that its sums are exact in any order."""
    return 2.0 ** (10 + element.mantissa_bits - element.max_exponent)


def top_exponent_field(dtype: torch.dtype) -> int:
    """The float32 exponent field of `dtype`'s largest value. MX scales never round up past it."""
    return math.frexp(torch.finfo(dtype).max)[1] + 126
