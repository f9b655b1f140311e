"""Loads and launches compiled kernels through the CUDA driver or the HIP runtime, with ctypes."""

import ctypes
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_uint64, c_void_p
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import torch

from mxtensor import _compat
from mxtensor._backends.interface import Device

# From cuda.h.
RELAXED_CAPTURE = 2
NO_CONTEXT = 201
STATIC_SHARED_MEMORY, MOST_DYNAMIC_SHARED_MEMORY = 1, 8
CLUSTER_SIZE, EARLY_START = 4, 6
EARLY_START_IN_GRAPHS = 12030  # The first driver that can capture it.
SWIZZLES = {32: 1, 64: 2, 128: 3}
FETCH_256_BYTES = 3
TENSOR_MAP_BYTES = 128
ATTRIBUTE = struct.Struct("I4x3I52x")
CONFIGURATION = struct.Struct("7IPPI4x")
ONE_PARAMETER = c_char_p * 1

# Each call's name in CUDA and in HIP, and its parameters. Declaring those of `launch` would only slow it.
CALLS: dict[str, tuple[str | None, str | None, list[type] | None]] = {
    "load_module": ("cuModuleLoadData", "hipModuleLoadData", [POINTER(c_void_p), c_char_p]),
    "get_function": ("cuModuleGetFunction", "hipModuleGetFunction", [POINTER(c_void_p), c_void_p, c_char_p]),
    "launch": ("cuLaunchKernelEx", None, None),
    "launch_with_sizes": (None, "hipModuleLaunchKernel", [c_void_p, *[c_uint] * 7, *[c_void_p] * 3]),
    "swap_capture_mode": ("cuThreadExchangeStreamCaptureMode", "hipThreadExchangeStreamCaptureMode", [POINTER(c_int)]),
    "error_name": ("cuGetErrorName", "hipDrvGetErrorName", [c_int, POINTER(c_char_p)]),
    "get_version": ("cuDriverGetVersion", None, [POINTER(c_int)]),
    "get_device": ("cuDeviceGet", None, [POINTER(c_int), c_int]),
    "primary_context": ("cuDevicePrimaryCtxRetain", None, [POINTER(c_void_p), c_int]),
    "push_context": ("cuCtxPushCurrent_v2", None, [c_void_p]),
    "pop_context": ("cuCtxPopCurrent_v2", None, [POINTER(c_void_p)]),
    "get_attribute": ("cuFuncGetAttribute", None, [POINTER(c_int), c_int, c_void_p]),
    "set_attribute": ("cuFuncSetAttribute", None, [c_void_p, c_int, c_int]),
    "encode_map": ("cuTensorMapEncodeTiled", None, [c_void_p, c_int, c_uint, *[c_void_p] * 5, *[c_int] * 4]),
}


class Driver:
    def __init__(self, library: ctypes.CDLL, is_hip: bool) -> None:
        self.calls = {}
        for call, (cuda_name, hip_name, parameters) in CALLS.items():
            if name := hip_name if is_hip else cuda_name:
                self.calls[call] = library[name]
                if parameters is not None:
                    self.calls[call].argtypes = parameters

    def call(self, call: str, *arguments: object) -> None:
        if status := self.calls[call](*arguments):
            raise self.error(call, status)

    def error(self, call: str, status: int) -> RuntimeError:
        name = c_char_p()
        self.calls["error_name"](status, byref(name))
        return RuntimeError(f"{self.calls[call].__name__} failed with {(name.value or b'').decode() or status}")

    def load_function(self, handle: c_void_p, image: bytes, name: str) -> None:
        module = c_void_p()
        self.call("load_module", byref(module), image)
        self.call("get_function", byref(handle), module, name.encode())


def loaded_libraries(prefix: str) -> list[str]:
    """Paths that this process has mapped. A second copy of a runtime would not know torch's streams."""
    with suppress(OSError):
        paths = (line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines())
        return sorted({path for path in paths if path.rpartition("/")[2].startswith(prefix)})
    return []


@cache
def load() -> Driver:
    if torch.version.hip:
        return Driver(ctypes.CDLL([*loaded_libraries("libamdhip64.so"), "libamdhip64.so"][0]), is_hip=True)
    return Driver(ctypes.CDLL("nvcuda.dll" if hasattr(ctypes, "WinDLL") else "libcuda.so.1"), is_hip=False)


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """Lets this thread allocate and wait, which a graph capture in any thread would otherwise forbid."""
    mode = c_int(RELAXED_CAPTURE)
    load().call("swap_capture_mode", byref(mode))
    try:
        yield
    finally:
        load().call("swap_capture_mode", byref(mode))


class Geometry(NamedTuple):
    grid: tuple[int, int]
    threads: int
    shared_memory: int = 0  # Dynamic.
    cluster: int = 1  # Blocks, along the grid's first axis.


class _PrimaryContext:
    """Makes torch's context for a device current. A thread that has made no CUDA call yet has none."""

    def __init__(self, driver: Driver, index: int) -> None:
        self.driver, self.handle, device = driver, c_void_p(), c_int()
        driver.call("get_device", byref(device), index)
        driver.call("primary_context", byref(self.handle), device)

    def __enter__(self) -> None:
        self.driver.call("push_context", self.handle)

    def __exit__(self, *error: object) -> None:
        self.driver.call("pop_context", byref(c_void_p()))


@cache
def _attributes(cluster: int, starts_early: bool) -> tuple[ctypes.Array[ctypes.c_char], int]:
    """An array of CUlaunchAttribute, which must outlive every configuration that points to it, and its length."""
    entries = [ATTRIBUTE.pack(CLUSTER_SIZE, cluster, 1, 1)] * (cluster > 1)
    entries += [ATTRIBUTE.pack(EARLY_START, 1, 0, 0)] * starts_early
    return ctypes.create_string_buffer(b"".join(entries)), len(entries)


@lru_cache(maxsize=4096)
def _configuration(geometry: Geometry, stream: int, starts_early: bool) -> bytes:
    grid, threads, shared_memory, cluster = geometry
    attributes, count = _attributes(cluster, starts_early)
    return CONFIGURATION.pack(*grid, 1, threads, 1, 1, shared_memory, stream, ctypes.addressof(attributes), count)


class CudaFunction:
    """A kernel on one device. Its only parameter is a struct, which the driver copies at the launch."""

    def __init__(self, image: bytes, name: str, device: Device) -> None:
        self.driver, self.index, self.handle = load(), device.index, c_void_p()
        self.image = image  # The driver may put off reading it until the first launch.
        self.context = _PrimaryContext(self.driver, device.index)
        self.launch = self.driver.calls["launch"]
        version, static_bytes = c_int(), c_int()
        self.driver.call("get_version", byref(version))
        self.can_start_early = device.capability >= 90 and version.value >= EARLY_START_IN_GRAPHS
        with relaxed_capture(), self.context:
            self.driver.load_function(self.handle, image, name)
            self.driver.call("get_attribute", byref(static_bytes), STATIC_SHARED_MEMORY, self.handle)
            room = device.shared_memory - static_bytes.value
            self.driver.call("set_attribute", self.handle, MOST_DYNAMIC_SHARED_MEMORY, room)

    def __call__(self, geometry: Geometry, struct: bytes) -> None:
        # Blocks that start early would wait on the very processors that were left free.
        starts_early = self.can_start_early and not _compat.reserved_processors()
        configuration = _configuration(geometry, _compat.current_stream(self.index), starts_early)
        arguments = configuration, self.handle, ONE_PARAMETER(struct), None
        status = self.launch(*arguments) if _compat.current_device() == self.index else NO_CONTEXT
        if status == NO_CONTEXT:
            with self.context:
                status = self.launch(*arguments)
        if status:
            raise self.driver.error("launch", status)


class HipFunction:
    def __init__(self, image: bytes, name: str, device: Device) -> None:
        self.driver, self.index, self.handle = load(), device.index, c_void_p()
        self.image = image
        with relaxed_capture(), torch.cuda.device(device.index):
            self.driver.load_function(self.handle, image, name)

    def __call__(self, geometry: Geometry, struct: bytes) -> None:
        sizes = *geometry.grid, 1, geometry.threads, 1, 1, geometry.shared_memory
        with torch.cuda.device(self.index):
            stream = _compat.current_stream(self.index)
            self.driver.call("launch_with_sizes", self.handle, *sizes, stream, ONE_PARAMETER(struct), None)


class Boxes(NamedTuple):
    """A stack of matrices of bytes, as the copy engine of sm_90 fetches it."""

    sizes: tuple[int, int, int]  # Bytes in a row, rows, and matrices.
    strides: tuple[int, int]  # Between rows, and between matrices.
    box: tuple[int, int]  # 32, 64 or 128 bytes, which are swizzled, by some rows.


@lru_cache(maxsize=8192)
def tensor_map(address: int, boxes: Boxes, index: int) -> bytes:
    """A CUtensorMap. It holds no reference to the memory, so it is right for any tensor that lies there."""
    driver, room = load(), ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
    start = -ctypes.addressof(room) % TENSOR_MAP_BYTES
    shape = (c_uint64 * 3)(*boxes.sizes), (c_uint64 * 2)(*boxes.strides), (c_uint * 3)(*boxes.box, 1)
    options = (c_uint * 3)(1, 1, 1), 0, SWIZZLES[boxes.box[0]], FETCH_256_BYTES, 0
    with _PrimaryContext(driver, index):
        driver.call("encode_map", byref(room, start), 0, 3, address, *shape, *options)
    return room.raw[start : start + TENSOR_MAP_BYTES]
