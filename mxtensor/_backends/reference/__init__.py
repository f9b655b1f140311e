"""The numerics, defined in plain PyTorch. It runs on any device, and every other backend is held to it."""

from mxtensor._backends.interface import EVERYTHING, Kernel, finish
from mxtensor._backends.reference.casts import (
    decode,
    dequantize,
    encode,
    global_scale_for,
    nearest_magnitude,
    quantize,
    quantize_activations,
    row_maxima,
    scale_codes,
    searched_codes,
    shifted_codes,
    steps_of,
)
from mxtensor._backends.reference.products import product
from mxtensor._backends.reference.training import dual_cast, gated_cast, outer_product, row_hashes

__all__ = [
    "KERNELS",
    "decode",
    "dequantize",
    "dual_cast",
    "encode",
    "global_scale_for",
    "nearest_magnitude",
    "outer_product",
    "product",
    "quantize",
    "quantize_activations",
    "row_maxima",
    "scale_codes",
    "searched_codes",
    "shifted_codes",
    "steps_of",
]

KERNELS = tuple(
    Kernel(f"reference.{run.__name__}", run.__name__, EVERYTHING, lambda problem: None, run)
    for run in (quantize, dequantize, row_maxima, product, finish, dual_cast, gated_cast, outer_product, row_hashes)
)
