"""The names by which pickles know our records and functions, so that private files can move.

A class keeps its true `__module__`, through which `inspect` and `typing` find its source. Its instances are pickled
as a call of `mxtensor._restore` with its public name instead.
"""

import copyreg
import inspect
import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

# Each private path that a release's pickles may hold, and the public name that it stands for. Never remove one.
# They are listed under the package that Python imports on its way to them.
RELEASED_PATHS = {
    "mxtensor": {
        "_backends.selection.Explanation": "Explanation",
        "_backends.selection.use_backends": "use_backends",
        "_formats.Element": "Element",
        "_formats.Format": "Format",
        "_formats.Scale": "Scale",
        "_inference.convert.convert": "convert",
        "_inference.report.ConvertedWeight": "ConvertedWeight",
        "_inference.report.Report": "Report",
        "_tensor.base.BlockScaledTensor": "BlockScaledTensor",
        "_tensor.classes.MXTensor": "MXTensor",
        "_tensor.classes.NVFP4Tensor": "NVFP4Tensor",
        "_tensor.classes.quantize": "quantize",
        "_tensor.products.explain": "explain",
    },
    "mxtensor._checkpoint": {
        "loading.load": "load",
        "quantizing.quantize_checkpoint": "quantize_checkpoint",
        "report.CheckpointReport": "CheckpointReport",
        "report.Layer": "ConvertedWeight",
        "saving.save": "save",
    },
    "mxtensor.training": {
        "_convert.Report": "training.Report",
        "_convert.convert": "training.convert",
        "_convert.undo": "training.undo",
        "_expert_parallel.Dispatched": "training.Dispatched",
        "_expert_parallel.Hop": "training._Hop",
        "_expert_parallel.Route": "training.Route",
        "_expert_parallel.combine": "training.combine",
        "_expert_parallel.dispatch": "training.dispatch",
        "_expert_parallel.local_experts": "training.local_experts",
        "_intercept.Target": "training._Target",
        "_intercept.converted_forward": "training._converted_forward",
        "_products.grouped_mm": "training.grouped_mm",
        "_products.linear": "training.linear",
        "_recipe.Recipe": "training.Recipe",
    },
}

_published: dict[str, Any] = {}


def publish(package: str, namespace: dict[str, Any]) -> None:
    """Has pickles name the classes and functions in a package's `namespace` as members of the public `package`."""
    for name, value in namespace.items():
        if not callable(value) or not value.__module__.startswith("mxtensor.") or "._" not in value.__module__:
            continue
        public_name = f"{package}.{name}".removeprefix("mxtensor.")
        _published[public_name] = value
        if inspect.isfunction(value):
            value.__module__ = package
            value.__qualname__ = name
        elif _is_record(value):
            copyreg.pickle(value, partial(_reduce, public_name))
            torch.serialization.add_safe_globals([value])
    for path, public_name in RELEASED_PATHS.get(namespace["__name__"], {}).items():
        _keep_path(f"{namespace['__name__']}.{path}", _published[public_name])


def _is_record(value: Any) -> bool:
    return isinstance(value, type) and not issubclass(value, torch.Tensor)  # Tensors have a format of their own.


def _keep_path(path: str, value: Any) -> None:
    module, _, name = path.rpartition(".")
    vars(_module_or_stand_in(module)).setdefault(name, value)
    if _is_record(value):
        torch.serialization.add_safe_globals([(value, path)])


def _module_or_stand_in(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ModuleNotFoundError:
        _module_or_stand_in(name.rpartition(".")[0])
        return sys.modules.setdefault(name, ModuleType(name))


def _reduce(public_name: str, record: Any) -> tuple[Any, ...]:
    _, arguments, *state = record.__reduce_ex__(2)
    return _restore, (public_name, *(argument for argument in arguments if argument is not type(record))), *state


def _restore(public_name: str, *arguments: Any) -> Any:
    """Files may call this under `weights_only`, so it makes published records and calls nothing else."""
    hasattr(sys.modules["mxtensor"], public_name.partition(".")[0])  # Loads a lazy package.
    cls = _published.get(public_name)
    if cls is None or not _is_record(cls):
        raise ValueError(f"this file holds a mxtensor.{public_name}, which this version lacks; upgrade mxtensor")
    return cls.named(*arguments) if public_name == "Format" else cls.__new__(cls, *arguments)
