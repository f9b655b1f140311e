"""The hand-written CUDA and HIP kernels of kernels/gpu, compiled for the card at first use."""

from mxtensor._backends.interface import BYTE_SCALED, Kernel
from mxtensor._backends.native import decode, finish, matmul, mixed
from mxtensor._backends.native.arguments import card_declines

KERNELS = (
    decode.KERNEL,
    matmul.FP8_KERNEL,
    mixed.KERNEL,
    matmul.EXACT_KERNEL,
    *matmul.OUTER_KERNELS,
    Kernel("native.finish", "finish", BYTE_SCALED, card_declines, finish.finish),
)
