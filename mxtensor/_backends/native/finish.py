"""Launches the vendor's epilogue, which takes one pass over the sums where torch's operators take several."""

from __future__ import annotations

import struct

import torch
from torch import Tensor

from mxtensor._backends.epilogue import Epilogue
from mxtensor._backends.interface import Problem, describe_device
from mxtensor._backends.native import programs
from mxtensor._backends.native.arguments import (
    DENSE,
    GROUPS,
    ROWS,
    card_declines,
    dense_fields,
    groups_fields,
    rows_fields,
)

THREADS = 256
PROGRAM = programs.Program("finish", (("THREADS", THREADS),))
ARGUMENTS = struct.Struct(f"3q2d{DENSE * 3}{ROWS * 2}{GROUPS}")


def declines(problem: Problem) -> str | None:
    return card_declines(problem.device)


def finish(e: Epilogue) -> Tensor:
    sums, (rows, columns) = e.sums, e.sums.shape
    out = sums if sums.dtype == e.out_dtype else torch.empty_like(sums, dtype=e.out_dtype)
    arguments = ARGUMENTS.pack(
        *(rows, columns, out is sums and not e.changes_values, e.alpha, e.beta),
        *dense_fields(sums),
        *dense_fields(e.bias),
        *dense_fields(out),
        *rows_fields(e.row_scale),
        *rows_fields(e.column_scale),
        *groups_fields(e.offsets),
    )
    programs.launcher(PROGRAM, describe_device(sums.device))((rows, 1), THREADS, arguments)
    return out
