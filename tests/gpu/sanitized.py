"""Runs the native kernels at the edges of their tensors. test_native.py starts it under AddressSanitizer."""

import sys
from itertools import product

import torch

from mxtensor._backends.examples import sample, sample_packed
from mxtensor._backends.interface import Epilogue, Product
from mxtensor._backends.native import decode, finish, matmul, mixed
from mxtensor._backends.training import OuterProduct, grouped_room
from mxtensor._formats import FLOAT_DTYPES, MXFP4, MXFP8, NVFP4
from mxtensor._layouts import CANONICAL, SWIZZLED, Packed
from tests.support.native_host import on_host

FLAGS = ("-O0", "-fsanitize=address,undefined", "-fsanitize-recover=address")
OFFSETS = [[1, 1, 2], [99, 100, 101], [-5, 1, -7], [2, 1, 0], [2**31 - 1, -(2**31), 2**31 - 1], [0, 0, 0]]


def multiply(p):
    decode.KERNEL.run(p._replace(settings=decode.Settings(16, 2, 2, 2, 1)))


def exercise(format, dtype):
    for depth, layout in product((96, 1, 77), (CANONICAL, SWIZZLED)):
        b = sample_packed(format, 17, depth).arranged(layout)
        multiply(Product(sample(3, depth, dtype=dtype), b, Epilogue(dtype, sample(17, dtype=dtype))))
    # Fewer rows than groups and more, which map blocks to groups differently.
    for rows, ends in product((2, 9), OFFSETS):
        offsets = torch.tensor(ends, dtype=torch.int32)
        multiply(Product(sample(rows, 32, dtype=dtype), sample_packed(format, 3, 5, 32), Epilogue(dtype), offsets))
        finish.finish(sample(rows, 8), Epilogue(dtype, sample(8), 1, 1, sample(rows, 1), sample(3, 8, 1)), offsets)


def exercise_expansions():
    b = sample_packed(MXFP8, 8, 77)
    for scale in (b.scale, b.scale - 90):  # The second is too small for E4M3, so its tiles are computed again.
        matmul.FP8_KERNEL.run(Product(sample_packed(MXFP4, 3, 77), b._replace(scale=scale), Epilogue(torch.bfloat16)))
    data, scales = grouped_room(MXFP4, 9, 3, 16)
    columns = Packed(torch.zeros(8, data, dtype=torch.uint8), torch.zeros(8, scales, dtype=torch.uint8), None, MXFP4, 9)
    for ends in OFFSETS[3:5]:
        p = OuterProduct(columns, columns, torch.tensor(ends, dtype=torch.int32), 16, torch.bfloat16)
        matmul.outer_product(p, in_fp8=True)
        b = sample_packed(MXFP8, 3, 8, 32)
        matmul.FP8_KERNEL.run(Product(sample(9, 32), b, Epilogue(torch.bfloat16), p.offsets, a_format=MXFP8))


def exercise_mixed():
    for format, tile in ((NVFP4, mixed.TILES[0]._replace(splits=2)), (MXFP8, mixed.TILES[1])):
        x = sample(9, 320, dtype=torch.bfloat16)
        mixed.KERNEL.run(
            Product(x, sample_packed(format, 6, 320), Epilogue(x.dtype, sample(6)), a_format=format, settings=tile)
        )
        for ends in OFFSETS:
            offsets = torch.tensor(ends, dtype=torch.int32)
            mixed.KERNEL.run(Product(x, sample_packed(format, 3, 6, 320), Epilogue(x.dtype), offsets, settings=tile))


def main(extent):
    cases = [("sm_90", NVFP4, torch.bfloat16)]
    if extent == "all":
        cases = product(("sm_90", "gfx942"), (MXFP4, NVFP4, MXFP8), FLOAT_DTYPES)
    for arch, format, dtype in cases:
        with on_host(arch, flags=FLAGS):
            exercise(format, dtype)
    if extent == "all":
        for arch in ("sm_89", "sm_90"):
            with on_host(arch, flags=FLAGS):
                exercise_expansions()
        with on_host("sm_90", flags=FLAGS):
            exercise_mixed()
    print("CONTROL", file=sys.stderr, flush=True)
    with on_host("sm_90", flags=FLAGS):
        b = sample_packed(NVFP4, 17, 96)
        short = b._replace(scale=b.scale[:16].clone())
        multiply(Product(sample(1, 96, dtype=torch.bfloat16), short, Epilogue(torch.bfloat16)))


if __name__ == "__main__":
    main(sys.argv[1])
