"""Block-scaled tensors for PyTorch: MXFP8, MXFP6, MXFP4, MXINT8 and NVFP4."""

import typing
from importlib import import_module as _import_module

from mxtensor._backends.selection import use_backends
from mxtensor._formats import Format
from mxtensor._quantization.convert import convert
from mxtensor._tensor import MXTensor, NVFP4Tensor, explain, quantize
from mxtensor._tensor.pickling import _unpickle as _unpickle

if typing.TYPE_CHECKING:
    from mxtensor import training
    from mxtensor._checkpoint import load, quantize_checkpoint, save

__version__ = "0.1.0"

__all__ = [
    "Format",
    "MXTensor",
    "NVFP4Tensor",
    "convert",
    "explain",
    "load",
    "quantize",
    "quantize_checkpoint",
    "save",
    "training",
    "use_backends",
]


def __getattr__(name: str) -> object:
    # These load on first use, which keeps `import mxtensor` light.
    if name in ("training", "integrations"):
        return _import_module(f"mxtensor.{name}")
    if name in ("load", "quantize_checkpoint", "save"):
        return getattr(_import_module("mxtensor._checkpoint"), name)
    raise AttributeError(f"module 'mxtensor' has no attribute {name!r}")
