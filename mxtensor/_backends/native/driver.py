"""Loads and launches compiled kernels through the CUDA driver or the HIP runtime, with ctypes."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p
from functools import cache
from pathlib import Path

import torch

RELAXED_CAPTURE = 2

# Each call's name in CUDA and in HIP, and its parameters.
CALLS: dict[str, tuple[str, str | None, list[type]]] = {
    "load_module": ("cuModuleLoadData", "hipModuleLoadData", [POINTER(c_void_p), c_char_p]),
    "get_function": ("cuModuleGetFunction", "hipModuleGetFunction", [POINTER(c_void_p), c_void_p, c_char_p]),
    "launch": ("cuLaunchKernel", "hipModuleLaunchKernel", [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p]),
    "swap_capture_mode": ("cuThreadExchangeStreamCaptureMode", "hipThreadExchangeStreamCaptureMode", [POINTER(c_int)]),
    "error_name": ("cuGetErrorName", "hipDrvGetErrorName", [c_int, POINTER(c_char_p)]),
    "get_device": ("cuDeviceGet", None, [POINTER(c_int), c_int]),
    "primary_context": ("cuDevicePrimaryCtxRetain", None, [POINTER(c_void_p), c_int]),
    "push_context": ("cuCtxPushCurrent_v2", None, [c_void_p]),
    "pop_context": ("cuCtxPopCurrent_v2", None, [POINTER(c_void_p)]),
}


class Driver:
    def __init__(self, library: ctypes.CDLL, is_hip: bool) -> None:
        self.is_hip = is_hip
        self._calls = {}
        for call, (cuda_name, hip_name, parameters) in CALLS.items():
            if name := hip_name if is_hip else cuda_name:
                self._calls[call] = library[name]
                self._calls[call].argtypes = parameters

    def call(self, call: str, *arguments: object) -> None:
        if status := self._calls[call](*arguments):
            name = c_char_p()
            self._calls["error_name"](status, byref(name))
            raise RuntimeError(f"{self._calls[call].__name__} failed with {(name.value or b'').decode() or status}")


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


def current_stream(index: int) -> int:
    # The public call builds a Stream object, which takes longer than the launch.
    return torch._C._cuda_getCurrentRawStream(index)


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


class Function:
    """A kernel on one device. Its only parameter is a struct, which the driver copies at the launch."""

    def __init__(self, image: bytes, name: str, index: int) -> None:
        self.driver, self.index, self.handle, module = load(), index, c_void_p(), c_void_p()
        self.image = image  # The driver may put off reading it until the first launch.
        self.context = None if self.driver.is_hip else _PrimaryContext(self.driver, index)
        with relaxed_capture(), self.context or torch.cuda.device(index):
            self.driver.call("load_module", byref(module), image)
            self.driver.call("get_function", byref(self.handle), module, name.encode())

    def __call__(self, grid: tuple[int, int], threads: int, struct: bytes) -> None:
        parameters, stream = (c_char_p * 1)(struct), current_stream(self.index)
        with self.context or torch.cuda.device(self.index):
            self.driver.call("launch", self.handle, *grid, 1, threads, 1, 1, 0, stream, parameters, None)
