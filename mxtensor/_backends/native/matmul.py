"""Products of two quantized operands on tensor cores without block scales: both are expanded, and then multiplied.

MX operands go to E4M3 under one scale a row, which is twice as fast as bfloat16. The product marks the tiles that
may be outside the error bound. Three more launches compute those in bfloat16, and end at once if there are none.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from mxtensor._backends.interface import (
    BIAS_BY_ROW,
    Accepts,
    Device,
    Epilogue,
    Kernel,
    Problem,
    Product,
    Repeat,
    address,
)
from mxtensor._backends.native import driver, expand, prepared, programs
from mxtensor._backends.native.arguments import (
    CANONICAL_DECODED,
    LATER,
    TENSOR_MAP,
    dense_fields,
    free_processors,
    matrix_fields,
    product_declines,
    template,
)
from mxtensor._backends.native.driver import Boxes, Geometry
from mxtensor._backends.native.mixed import tile_count
from mxtensor._backends.training import OuterProduct
from mxtensor._formats import MXFP4, MXFP8
from mxtensor._layouts import CANONICAL, Packed, divide_up, round_up

TILE_ROWS, TILE_COLUMNS, DEPTH_STEP = 256, 128, 128
DOUBT_BYTES = 8  # For each tile.
OPERAND_BOX, RESULT_BOX = (128, 128), (128, 16)
FEWEST_ROWS = 768  # In each group. With fewer, expanding the weight costs more than FP8 saves.
MOST_WEIGHT_BYTES = 1 << 30  # Of scratch.
FITS_E4M3 = Accepts((MXFP4, MXFP8), (CANONICAL,))

Parts = tuple[Tensor, Tensor | None, Tensor | None]
# Takes both operands' parts, the bias and the offsets.
Multiply = Callable[[Parts, Parts, Tensor | None, Tensor | None], Tensor]
# Takes the pitch, whether to write E4M3, and whether the launch is expected to find nothing to do.
Expander = Callable[[int, bool, bool], expand.Expansion]


class Engine(NamedTuple):
    source: str
    threads: int
    shared_memory: int
    cluster: int = 1

    @property
    def is_hoppers(self) -> bool:
        return self.cluster > 1

    def program(self, is_e4m3: bool) -> programs.Program:
        return programs.Program.of(self.source, self.is_hoppers, e4m3=is_e4m3)


# Four stages each. The second adds their barriers, and room for results on their way out.
WARPS = Engine("matmul", 256, 4 * 24576)
WARPGROUPS = Engine("matmul_sm90", 384, 4 * (49152 + 16) + 32768, cluster=2)


def engine_of(device: Device) -> Engine:
    return WARPGROUPS if device.capability == 90 else WARPS


def _operands_decline(problem: Problem) -> str | None:
    if reason := product_declines(problem):
        return reason
    if problem.a_format is None:
        return "it needs quantized activations, and these are dense"
    if BIAS_BY_ROW in problem.options:
        return "it takes only a bias that is the same for every row"
    if problem.columns % 8 or 0 in (problem.rows, problem.columns, problem.depth, problem.groups):
        return "it needs a multiple of 8 outputs, and no empty operand"
    return expand.left_declines(problem)


def _is_too_small(problem: Problem) -> str | None:
    if problem.operation != "product":  # The other kernels expand both operands too.
        return None
    if problem.rows < FEWEST_ROWS * (problem.groups or 1):
        return f"it pays from {FEWEST_ROWS} rows {'a group' if problem.groups else 'up'}"
    is_training = problem.dtype is None  # It has room for a gradient of that size.
    if not is_training and 2 * (problem.groups or 1) * problem.columns * problem.depth > MOST_WEIGHT_BYTES:
        return f"expanding the weight would take more than {MOST_WEIGHT_BYTES >> 20} MiB"
    return None


def fp8_declines(problem: Problem) -> str | None:
    if problem.device.capability not in (89, 90):
        return f"it is for sm_89 and sm_90, and the tensors are on {problem.device}"
    if reason := _operands_decline(problem):
        return reason
    if problem.out_dtype == torch.float32:
        return "the FP8 tensor cores keep too few bits for a float32 result"
    return _is_too_small(problem)


def exact_declines(problem: Problem) -> str | None:
    if problem.device.capability != 90:
        return f"it is for sm_90, and the tensors are on {problem.device}"
    return _operands_decline(problem) or _is_too_small(problem)


class Plan(NamedTuple):
    """The sizes of one product. `outer_product` groups the depth, and `product` the rows."""

    problem: Problem
    engine: Engine

    @property
    def depth_groups(self) -> int:
        return (self.problem.groups or 0) if self.problem.operation != "product" else 0

    @property
    def pitch(self) -> int:
        return round_up(self.problem.depth, DEPTH_STEP) + DEPTH_STEP * self.depth_groups

    @property
    def lines(self) -> tuple[int, int]:
        """The rows of each expanded operand."""
        problem = self.problem
        return problem.rows, problem.columns * (1 if self.depth_groups else problem.groups or 1)

    @property
    def tiles(self) -> int:
        """Those that share a cluster count as one."""
        problem, width = self.problem, TILE_COLUMNS * self.engine.cluster
        if self.depth_groups:
            return self.depth_groups * divide_up(problem.rows, TILE_ROWS) * divide_up(problem.columns, width)
        return tile_count(problem, TILE_ROWS, width)

    def scratch_offsets(self) -> list[int]:
        """Of both operands' values and facts, the doubts and their flag; and then the size of it all."""
        values = [2 * lines * self.pitch for lines in self.lines]
        facts = [expand.FACT_BYTES * lines * (self.depth_groups or 1) for lines in self.lines]
        sizes = *values, *facts, DOUBT_BYTES * self.engine.cluster * self.tiles, 4
        return list(accumulate((round_up(size, 256) for size in sizes), initial=0))


def _boxes(plan: Plan, is_e4m3: bool) -> list[Boxes]:
    """Of both operands and the result. A float32 result does not use its own."""
    row_bytes, problem = plan.pitch * (1 if is_e4m3 else 2), plan.problem
    operands = [Boxes((row_bytes, lines, 1), (row_bytes, row_bytes * lines), OPERAND_BOX) for lines in plan.lines]
    sizes = 2 * problem.columns, problem.rows, plan.depth_groups or 1
    return [*operands, Boxes(sizes, (sizes[0], sizes[0] * sizes[1]), RESULT_BOX)]


def _prepare_launch(plan: Plan, is_e4m3: bool, e: Epilogue) -> Callable[..., None]:
    problem, engine, tiles = plan.problem, plan.engine, plan.tiles
    device, boxes = problem.device, _boxes(plan, is_e4m3) if engine.is_hoppers else []
    pack = template(
        *[TENSOR_MAP] * len(boxes),
        *(problem.rows, problem.columns, problem.depth, plan.pitch, tiles, plan.depth_groups),
        *(float(e.alpha), float(e.beta)),
        *[LATER] * 4,
        *dense_fields(e.bias),
        *matrix_fields(e.out_dtype, problem.columns),
        *(LATER, problem.groups or 0, LATER, LATER),
    )
    launch = programs.launcher(engine.program(is_e4m3), device)

    def multiply(left: int, right: int, facts: tuple[int, int], bias: int, out: int, *others: int) -> None:
        starts = zip((left, right, out), boxes, strict=False)
        maps = [driver.tensor_map(start, each, device.index) for start, each in starts]
        addresses = left, right, *facts, bias, out, *others
        blocks = min(tiles, free_processors(device) // engine.cluster or 1) * engine.cluster
        launch(Geometry((blocks, 1), engine.threads, engine.shared_memory, engine.cluster), pack(*maps, *addresses))

    return multiply


def _prepare(
    plan: Plan, expanders: tuple[Expander, Expander], shape: tuple[int, ...], in_fp8: bool, epilogue: Epilogue
) -> Multiply:
    *starts, size = plan.scratch_offsets()
    passes: list[tuple[Callable[..., None], ...]] = []
    for is_e4m3 in (True, False) if in_fp8 else (False,):
        is_repair = in_fp8 and not is_e4m3
        expansions = (expander(plan.pitch, is_e4m3, is_repair) for expander in expanders)
        passes.append((*expansions, _prepare_launch(plan, is_e4m3, epilogue)))

    def multiply(left: Parts, right: Parts, bias: Tensor | None, offsets: Tensor | None) -> Tensor:
        out = right[0].new_empty(shape, dtype=plan.problem.out_dtype)
        scratch, ends = right[0].new_empty(size), address(offsets)
        left_values, right_values, left_facts, right_facts, doubts, flag = (scratch.data_ptr() + at for at in starts)
        to_clear, only_if = flag, 0
        for expand_left, expand_right, launch in passes:
            expand_right(*right, ends, right_values, right_facts, to_clear, only_if)
            expand_left(*left, ends, left_values, left_facts, 0, only_if)
            operands = left_values, right_values, (left_facts, right_facts)
            launch(*operands, address(bias), out.data_ptr(), ends, doubts if in_fp8 else 0, flag)
            to_clear, only_if = 0, flag
        return out

    return multiply


def prepare(p: Product, problem: Problem, in_fp8: bool) -> Repeat:
    plan = Plan(problem, engine_of(problem.device))
    expanders = partial(expand.of_left, p), partial(expand.of_packed, p.b)
    multiply = _prepare(plan, expanders, prepared.result_shape(p), in_fp8, p.epilogue)

    def repeat(
        a: Tensor | Packed,
        data: Tensor,
        scale: Tensor,
        global_scale: Tensor | None,
        bias: Tensor | None,
        offsets: Tensor | None,
        a_global: Tensor | None,
    ) -> Tensor:
        return multiply(expand.parts_of(a, a_global), (data, scale, global_scale), bias, offsets)

    return repeat


def outer_product(p: OuterProduct, in_fp8: bool) -> Tensor:
    problem = p.problem()
    left, right = (partial(expand.of_packed, columns, offsets=p.offsets, align=p.align) for columns in (p.a, p.b))
    shape = len(p.offsets), problem.rows, problem.columns
    multiply = _prepare(Plan(problem, engine_of(problem.device)), (left, right), shape, in_fp8, Epilogue(p.out_dtype))
    return multiply(p.a[:3], p.b[:3], None, p.offsets)


FP8_KERNEL = prepared.kernel("native.fp8_product", FITS_E4M3, fp8_declines, partial(prepare, in_fp8=True))
EXACT_KERNEL = prepared.kernel(
    "native.expanded_product", CANONICAL_DECODED, exact_declines, partial(prepare, in_fp8=False)
)
OUTER_KERNELS = (
    Kernel("native.fp8_outer_product", "outer_product", FITS_E4M3, fp8_declines, partial(outer_product, in_fp8=True)),
    Kernel(
        "native.outer_product", "outer_product", CANONICAL_DECODED, exact_declines, partial(outer_product, in_fp8=False)
    ),
)
