"""Block-scaled tensors for PyTorch: MXFP8, MXFP6, MXFP4, MXINT8, NVFP4 and FP8."""

import typing as _typing
from contextlib import suppress as _suppress
from importlib import import_module as _import_module

from mxtensor import _pickles
from mxtensor._backends.selection import Explanation, use_backends
from mxtensor._formats import Element, Format, Scale
from mxtensor._model import connection as _connection
from mxtensor._pickles import _restore as _restore
from mxtensor._quantization.convert import convert
from mxtensor._quantization.report import ConvertedWeight, Report
from mxtensor._runtime.base import attach as _attach  # noqa: F401  Pickled models name it.
from mxtensor._runtime.compile import compile
from mxtensor._tensor import BlockScaledTensor, FP8Tensor, MXTensor, NVFP4Tensor, explain, quantize
from mxtensor._tensor.pickling import _unpickle as _unpickle

if _typing.TYPE_CHECKING:
    from mxtensor import training
    from mxtensor._checkpoint import CheckpointReport, load, quantize_checkpoint, save

__version__ = "0.1.0"

__all__ = [
    "BlockScaledTensor",
    "CheckpointReport",
    "ConvertedWeight",
    "Element",
    "Explanation",
    "FP8Tensor",
    "Format",
    "MXTensor",
    "NVFP4Tensor",
    "Report",
    "Scale",
    "compile",
    "convert",
    "explain",
    "load",
    "quantize",
    "quantize_checkpoint",
    "save",
    "training",
    "use_backends",
]

_pickles.publish(__name__, globals())


def _integrate(library: str) -> None:
    with _suppress(ImportError):  # The models of a release that is too old for it can still be converted.
        _import_module(f"mxtensor.integrations.{library}")


_connection.LISTENERS.append(_integrate)


def __getattr__(name: str) -> object:
    # These load on first use, which keeps `import mxtensor` light.
    if name in ("training", "integrations"):
        return _import_module(f"mxtensor.{name}")
    if name in ("CheckpointReport", "load", "quantize_checkpoint", "save"):
        return getattr(_import_module("mxtensor._checkpoint"), name)
    raise AttributeError(f"module 'mxtensor' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
