"""Launches the vendor's epilogue, which takes one pass over the sums where torch's operators take several."""

import torch
from torch import Tensor

from mxtensor._backends.interface import Epilogue, address, describe_device
from mxtensor._backends.native import programs
from mxtensor._backends.native.arguments import (
    dense_fields,
    groups_fields,
    rows_fields,
    template,
)
from mxtensor._backends.native.driver import Geometry

THREADS = 256
PROGRAM = programs.Program.of("finish", threads=THREADS)


def finish(sums: Tensor, e: Epilogue, offsets: Tensor | None) -> Tensor:
    rows, columns = sums.shape
    out = sums if sums.dtype == e.out_dtype else torch.empty_like(sums, dtype=e.out_dtype)
    pack = template(
        *(rows, columns, out is sums and not e.changes_values, float(e.alpha), float(e.beta)),
        *dense_fields(sums),
        *dense_fields(e.bias),
        *dense_fields(out),
        *rows_fields(e.row_scale),
        *rows_fields(e.column_scale),
        *groups_fields(offsets),
    )
    arguments = pack(*map(address, (sums, e.bias, out, e.row_scale, e.column_scale, offsets)))
    programs.launcher(PROGRAM, describe_device(sums.device))(Geometry((rows, 1), THREADS), arguments)
    return out
