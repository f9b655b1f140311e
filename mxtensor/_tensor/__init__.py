"""The tensor types. Importing the handler modules fills the base class's tables."""

from mxtensor._tensor import copies, distributed, pickling, products, views, writes
from mxtensor._tensor.base import BlockScaledTensor
from mxtensor._tensor.classes import MXTensor, NVFP4Tensor, from_parts, quantize, with_activations
from mxtensor._tensor.fp8 import FP8Tensor
from mxtensor._tensor.products import explain

__all__ = [
    "BlockScaledTensor",
    "FP8Tensor",
    "MXTensor",
    "NVFP4Tensor",
    "copies",
    "distributed",
    "explain",
    "from_parts",
    "pickling",
    "products",
    "quantize",
    "views",
    "with_activations",
    "writes",
]
