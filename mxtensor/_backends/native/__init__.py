"""The hand-written CUDA and HIP kernels of kernels/gpu, compiled for the card at first use."""

from mxtensor._backends.interface import Kernel
from mxtensor._backends.native import decode, finish

KERNELS = (
    Kernel("native.decode", "product", decode.declines, decode.product),
    Kernel("native.finish", "finish", finish.declines, finish.finish),
)
