"""Every kernel compiles for its cards, to the intended instructions, from the arguments that its launcher passes."""

from dataclasses import dataclass, fields
from itertools import product

import pytest
import torch

from mxtensor._backends.interface import Epilogue, Product
from mxtensor._backends.triton import settings
from mxtensor._formats import FORMATS
from mxtensor._layouts import CANONICAL, SWIZZLED, Packed, empty_parts
from tests.support import sass
from tests.support.ahead_of_time import compiled
from tests.support.gpu import CARDS, posing_as
from tests.support.numerics import MAIN_FORMATS
from tests.triton_kernels.harness import BY_NAME

MMA_SYNC = r"mma\.sync\.aligned\.m16n8k16\S*\.bf16\.bf16"
WIDE_TILE_INSTRUCTIONS = {
    "sm_90": r"wgmma\.mma_async\S*\.bf16\.bf16",
    "sm_100": r"tcgen05\.mma\S*kind::f16",
    "gfx942": r"v_mfma_f32_\w+bf16",
    "gfx950": r"v_mfma_f32_\w+bf16",
}
SCALED_INSTRUCTIONS = {
    "sm_100": r"tcgen05\.mma\S*block_scale",
    "sm_120": r"mma\.sync\S*block_scale",
    "gfx950": r"v_mfma_scale_f32",
}


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def empty_packed(name, *shape, layout=CANONICAL):
    format, (*rows, length) = FORMATS[name], shape
    global_scale = empty(*rows, 1) if format.has_outer_scale else None
    return Packed(*empty_parts(format, rows, length, "meta", layout), global_scale, format, length, layout)


@dataclass(frozen=True)
class Case:
    format: str
    rows: int
    activations: str | None = None
    size: int = 4096
    groups: int | None = None
    dtype: torch.dtype = torch.bfloat16
    layout: str = CANONICAL
    across: bool = False
    bias: bool = False

    def __str__(self):
        changed = [field.name for field in fields(self) if getattr(self, field.name) != field.default]
        return "-".join(f"{name}={getattr(self, name)}" for name in changed)

    def product(self):
        stack = () if self.groups is None else (self.groups,)
        return Product(
            empty(self.rows, self.size, dtype=self.dtype),
            empty_packed(self.format, *stack, self.size, self.size, layout=self.layout),
            Epilogue(self.dtype, empty(self.size, dtype=self.dtype) if self.bias else None),
            empty(self.groups, dtype=torch.int32) if self.groups else None,
            self.across,
            FORMATS.get(self.activations),
        )


def run_product(kernel, case):
    BY_NAME[kernel].run(case.product())


def run_casts(name, dtype, rows, transposed, layout):
    x = empty(4096, rows, dtype=dtype).t() if transposed else empty(rows, 4096, dtype=dtype)
    packed = empty_packed(name, rows, 4096)
    BY_NAME["triton.quantize"].run(x, packed.format, packed.format.default_rule, packed.global_scale, layout)
    if packed.global_scale is not None:
        BY_NAME["triton.row_maxima"].run(x)
    if not transposed:
        BY_NAME["triton.dequantize"].run(packed, dtype)


def matrix(cases, quick):
    """All but the quick ones are slow."""
    rest = [case for case in cases if case not in quick]
    return [*quick, *(pytest.param(*case, marks=pytest.mark.slow) for case in rest)]


CASTS = [
    ("nvfp4", torch.bfloat16, 4096, False, CANONICAL),
    ("mxfp8", torch.bfloat16, 4096, True, SWIZZLED),
    ("mxfp4", torch.float32, 4096, True, CANONICAL),
    ("mxfp6_e2m3", torch.float16, 1, False, SWIZZLED),
]


@pytest.mark.parametrize(
    "arch, name, dtype, rows, transposed, layout",
    matrix(
        [(arch, *cast) for arch in CARDS for cast in CASTS],
        [("sm_90", *CASTS[0]), ("gfx942", *CASTS[1])],
    ),
    ids=str,
)
def test_casts(arch, name, dtype, rows, transposed, layout):
    kernels = compiled(arch, run_casts, name, dtype, rows, transposed, layout)
    assert kernels[0].name == "quantize_kernel"
    for kernel in kernels:
        # Dequantize reads a few bytes for each 16 that it writes.
        kernel.check(wide_loads=kernel.name != "dequantize_kernel")
        assert not kernel.has(r"\.ftz|div\.(full|approx)"), "the reference's bytes need IEEE arithmetic"


# Each entry of the tables meets 4-bit and 8-bit weights.
DECODED = [
    *(Case("mxfp8", rows) for rows in (1, 16, 32, 64, 128, 256)),
    *(Case("nvfp4", rows) for rows in (1, 64, 256)),
    Case("nvfp4", 16, "nvfp4", layout=SWIZZLED, bias=True),
    *(Case("mxfp4", rows, size=2880, groups=32) for rows in (128, 512, 2048, 8192)),
    Case("mxfp6_e3m2", 16),
    Case("mxfp6_e2m3", 256),
    Case("mxint8", 16, dtype=torch.float16),
    Case("mxfp8_e5m2", 256, dtype=torch.float32),
    Case("nvfp4", 4096, groups=8, across=True),
]


@pytest.mark.parametrize(
    "arch, case",
    matrix(
        list(product(CARDS, DECODED)),
        [
            ("sm_90", Case("nvfp4", 16, "nvfp4", layout=SWIZZLED, bias=True)),
            ("sm_90", Case("mxfp8", 256)),
            ("sm_90", Case("mxfp4", 128, size=2880, groups=32)),
            ("sm_80", Case("nvfp4", 4096, groups=8, across=True)),
            ("gfx942", Case("mxfp8", 16)),
        ],
    ),
    ids=str,
)
def test_decoded_products(arch, case):
    with posing_as(arch, "meta") as card:
        tiling = settings.tiling("decoded", case.product().problem())
    instruction = MMA_SYNC if settings.uses_mma_sync(card, tiling) else WIDE_TILE_INSTRUCTIONS[arch]
    kernels = {kernel.name: kernel for kernel in compiled(arch, run_product, "triton.product", case)}
    assert ("sum_splits_kernel" in kernels) == (tiling.splits > 1)
    main = kernels.pop("product_kernel")
    main.check(instruction)
    assert not main.has(r"\b(atom|red)\.global|global_atomic"), "atomics would make sums vary from run to run"
    for kernel in kernels.values():
        kernel.check()


SCALED = [
    *(Case(name, 4096, name) for name in MAIN_FORMATS),
    *(Case(name, 100, name, layout=SWIZZLED, bias=True) for name in MAIN_FORMATS),
    *(Case(name, 8192, name, size=2880, groups=32) for name in MAIN_FORMATS),
    Case("mxfp4", 4096, "mxfp8"),
    Case("mxfp8", 4096, "mxfp4"),
    Case("mxfp8", 4096, "mxfp8_e5m2", dtype=torch.float32),
    Case("mxfp4", 8192, "mxfp8", size=2880, groups=32),
]


def accepts_scaled(arch, case):
    with posing_as(arch, "meta"):
        return settings.objection("scaled", case.product().problem()) is None


@pytest.mark.parametrize(
    "arch, case",
    matrix(
        [pair for pair in product(SCALED_INSTRUCTIONS, SCALED) if accepts_scaled(*pair)],
        [("sm_100", SCALED[2]), ("sm_120", SCALED[3]), ("gfx950", SCALED[7])],
    ),
    ids=str,
)
def test_block_scaled_products(arch, case):
    kernels = {kernel.name: kernel for kernel in compiled(arch, run_product, "triton.scaled_product", case)}
    kernels.pop("scaled_product_kernel").check(SCALED_INSTRUCTIONS[arch])
    for kernel in kernels.values():
        kernel.check()


PANELS = [Case("nvfp4", 4096, dtype=torch.float16, bias=True)]


@pytest.mark.parametrize("arch, case", matrix(list(product(CARDS, PANELS)), [("sm_90", PANELS[0])]), ids=str)
def test_panel_products(arch, case):
    kernels = compiled(arch, run_product, "triton.panel_product", case)
    assert kernels[0].name == "dequantize_kernel"
    for kernel in kernels:
        kernel.check(wide_loads=kernel.name != "dequantize_kernel")


SMALLEST = [
    ("triton.product", Case("nvfp4", 1, "nvfp4", size=1, bias=True)),
    ("triton.product", Case("mxfp6_e2m3", 1, "mxfp6_e2m3", size=1, groups=1, across=True)),
    ("triton.scaled_product", Case("mxfp8", 1, "mxfp8", size=1, groups=1)),
]


@pytest.mark.parametrize(
    "arch, kernel, case",
    matrix([(arch, *small) for arch in SCALED_INSTRUCTIONS for small in SMALLEST], [("sm_100", *SMALLEST[0])]),
    ids=str,
)
def test_sizes_of_one_which_become_constants(arch, kernel, case):
    kernels = compiled(arch, run_product, kernel, case)
    assert kernels[-1].name.endswith("product_kernel")
    assert all(each.shared_memory <= CARDS[arch].shared_memory for each in kernels)


PIPELINED = [
    *(Case(name, rows, size=size) for name in MAIN_FORMATS for rows in (17, 64, 128, 2047) for size in (4096, 2880)),
    Case("mxfp4", 2048, size=2880, groups=32),
    Case("mxfp4", 256, layout=SWIZZLED),
    Case("mxfp8", 256, across=True),
]


def loads_that_wait(kernel):
    """Those in the main loop that bring global memory to registers, and not through the pipeline's buffers."""
    names = [instruction.name.split(".")[0] for instruction in sass.main_loop(kernel.instructions())]
    assert "LDGSTS" in names
    return names.count("LDG")


@pytest.mark.parametrize(
    "arch, case",
    matrix(
        list(product(["sm_80", "sm_90"], PIPELINED)),
        [("sm_90", Case("mxfp8", 256)), ("sm_90", Case("mxfp4", 128, size=2880, groups=32))],
    ),
    ids=str,
)
def test_scales_go_through_the_pipeline(arch, case):
    kernel = compiled(arch, run_product, "triton.product", case)[0]
    assert loads_that_wait(kernel) == 0
    kernel.check()


@pytest.mark.slow
def test_an_odd_number_of_scales_does_not():
    assert loads_that_wait(compiled("sm_90", run_product, "triton.product", Case("mxfp8", 256, size=4128))[0])
