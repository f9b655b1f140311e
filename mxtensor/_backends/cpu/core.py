"""Loads the C++ core and packs its arguments. The structs are declared in kernels/cpu/api.h."""

import ctypes
import struct
import warnings
from contextlib import suppress
from functools import cache
from importlib import import_module
from itertools import count, takewhile
from pathlib import Path

import torch
from torch import Tensor

from mxtensor._formats import FLOAT_DTYPES, FORMATS, SCALE_RULES
from mxtensor._layouts import Packed

ABI_VERSION = 5
LIBRARY = "libmxtensor_core.so"

TYPE_CODES: dict[object, int] = {key: code for code, key in enumerate((None, *FLOAT_DTYPES, *FORMATS))}
RULE_CODES = {rule: code for code, rule in enumerate(SCALE_RULES)}

DENSE, PACKED = "5q", "10q"
CAST = struct.Struct(f"5q{DENSE}{PACKED}")
ROW_MAXIMA = struct.Struct(f"4q{DENSE}q")
PRODUCT = struct.Struct(f"7q2dq{DENSE}{PACKED}{PACKED}{DENSE}{DENSE}")
DUAL_CAST = struct.Struct(f"10q{DENSE}{PACKED}{PACKED}")
GATED_VALUES = struct.Struct(f"3q2d{DENSE}{DENSE}{DENSE}")  # What follows the DualCast in a GatedCast.
ROW_HASHES = ROW_MAXIMA
OUTER_PRODUCT = struct.Struct(f"6q{PACKED}{PACKED}{DENSE}")
NO_DENSE, NO_PACKED = (0,) * 5, (0,) * 10

Fields = tuple[int, ...]


class Core:
    def __init__(self, path: Path) -> None:
        self.library = library = ctypes.CDLL(str(path))
        if library.mx_abi_version() != ABI_VERSION:
            raise OSError(f"{path} was built from another version")
        library.mx_instruction_set.restype = ctypes.c_char_p
        names = takewhile(bool, map(library.mx_instruction_set, count()))
        self.instruction_sets = [name.decode() for name in names]
        pool = _torch_thread_pool()
        self.threaded = pool is not None
        library.mx_use_thread_pool(pool)

    def call(self, name: str, arguments: bytes) -> None:
        if getattr(self.library, name)(arguments):
            raise MemoryError(f"{name} could not allocate its scratch memory; free some memory or pass fewer rows")


@cache
def libtorch() -> ctypes.CDLL | None:
    for path in (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"):
        with suppress(OSError):
            return ctypes.CDLL(str(path))
    return None


def _torch_thread_pool() -> ctypes.c_void_p | None:
    # A lookup through torch's own library finds the OpenMP runtime that it uses, whatever its file name.
    function = getattr(libtorch(), "GOMP_parallel", None)
    return None if function is None else ctypes.cast(function, ctypes.c_void_p)


@cache
def find() -> Core | str:
    """The core, or the reason that there is none."""
    # An editable install spreads the package over the source and the build folders.
    paths = [Path(folder) / LIBRARY for folder in import_module(__package__).__path__]
    try:
        return Core(next(filter(Path.exists, paths), paths[0]))
    except OSError as error:
        return f"the C++ core did not load ({error}); reinstall mxtensor with a C++17 compiler on PATH"


@cache
def load() -> Core | str:
    """`find`, with a warning if there is no core."""
    core = find()
    if isinstance(core, str):
        warnings.warn(f"mxtensor will run slowly on the CPU: {core}", RuntimeWarning, stacklevel=2)
    return core


@cache
def loaded() -> Core:
    core = load()
    assert isinstance(core, Core), "selection offers CPU kernels only when the core has loaded"
    return core


def dense_fields(tensor: Tensor) -> Fields:
    """For a tensor of up to three dimensions."""
    return (tensor.data_ptr(), TYPE_CODES[tensor.dtype], *(0, 0, 0, *tensor.stride())[-3:])


def rows_fields(tensor: Tensor | None, unit: int = 1) -> Fields:
    """The address, group stride and row stride of a matrix or a stack of them. An element counts as `unit`."""
    if tensor is None:
        return 0, 0, 0
    strides = tensor.stride()
    return tensor.data_ptr(), strides[0] * unit if len(strides) == 3 else 0, strides[-2] * unit


def packed_fields(packed: Packed) -> Fields:
    data, scale, global_scale, format, _, _ = packed
    return (
        TYPE_CODES[format.name],
        *rows_fields(data),
        *rows_fields(scale, scale.itemsize),
        *rows_fields(global_scale),
    )
