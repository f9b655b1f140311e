"""Turns a source in kernels/gpu into code for one card, with whichever compiler this machine has."""

import ctypes
import importlib.util
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path

import torch

from mxtensor._backends.native.driver import loaded_libraries


class CompileError(RuntimeError):
    """No compiler was found, or it refused the source."""


class RuntimeCompiler:
    """NVRTC or hipRTC, which come with torch's GPU builds and share one interface."""

    def __init__(self, path: str, prefix: str) -> None:
        self.library, self.prefix = ctypes.CDLL(path), prefix
        # NVRTC opens its other half by name, which works outside the search path only once that is loaded.
        for builtins in Path(path).parent.glob(f"lib{prefix}-builtins.so.*") if Path(path).is_absolute() else ():
            ctypes.CDLL(str(builtins))
        major, minor = c_int(), c_int()
        self._call("Version", byref(major), byref(minor))
        self.identity = f"{prefix} {major.value}.{minor.value} {torch.version.hip or ''}".strip()

    def _call(self, name: str, *arguments: object) -> None:
        if status := self.library[self.prefix + name](*arguments):
            raise CompileError(f"{self.prefix}{name} failed with status {status}")

    def _fetch(self, program: c_void_p, part: str) -> bytes:
        size = c_size_t()
        self._call(f"Get{part}Size", program, byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        self._call(f"Get{part}", program, buffer)
        return buffer.raw[: size.value]

    def compile(self, source: Path, arch: str, options: Sequence[str]) -> bytes:
        is_nvidia = self.prefix == "nvrtc"
        target = [f"--gpu-architecture={arch}"] if is_nvidia else [f"--offload-arch={arch}", "-O3"]
        flags = [flag.encode() for flag in (*target, "-std=c++17", f"-I{source.parent}", *options)]
        program = c_void_p()
        self._call("CreateProgram", byref(program), source.read_bytes(), source.name.encode(), 0, None, None)
        try:
            if self.library[f"{self.prefix}CompileProgram"](program, len(flags), (c_char_p * len(flags))(*flags)):
                log = self._fetch(program, "ProgramLog").decode(errors="replace").strip("\0\n")
                raise CompileError(f"{self.identity} could not compile {source.name} for {arch}: {log}")
            return self._fetch(program, "CUBIN" if is_nvidia else "Code")
        finally:
            self._call("DestroyProgram", byref(program))


class CommandCompiler:
    """nvcc or clang. The sources include no vendor header, so clang needs no ROCm installation."""

    def __init__(self, command: str) -> None:
        self.command = shutil.which(command) or command
        self.identity = self._run("--version").strip()

    def _run(self, *arguments: str) -> str:
        done = subprocess.run([self.command, *arguments], capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise CompileError(f"{self.command} failed: {done.stderr.strip()}")
        return done.stdout

    def compile(self, source: Path, arch: str, options: Sequence[str]) -> bytes:
        target = ["-cubin", f"-arch={arch}"]
        if not arch.startswith("sm_"):
            target = ["-x", "hip", f"--offload-arch={arch}", "--offload-device-only", "--no-gpu-bundle-output"]
            target += ["-nogpuinc", "-nogpulib", "-O3"]
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "kernel")
            self._run(*target, "-std=c++17", *options, str(source), "-o", str(output))
            return output.read_bytes()


# Each has an `identity`, which differs wherever its output may.
Compiler = RuntimeCompiler | CommandCompiler


def _library_paths(prefix: str) -> Iterator[str]:
    """The copy that torch uses first, then those in wheels, then the system's."""
    name = f"lib{prefix}.so"
    yield from loaded_libraries(name)
    wheels = importlib.util.find_spec("nvidia")
    for root in (Path(torch.__file__).parent, *(wheels.submodule_search_locations or () if wheels else ())):
        for pattern in (f"lib/{name}*", f"*/lib/{name}*"):
            yield from map(str, sorted(Path(root).glob(pattern)))
    if torch.version.cuda:
        yield f"{name}.{torch.version.cuda.partition('.')[0]}"
    yield name


def _first_that_loads(make: Callable[[str], Compiler], names: Iterator[str] | Sequence[str]) -> Compiler | None:
    for name in names:
        with suppress(OSError, AttributeError, CompileError):
            return make(name)
    return None


@cache
def runtime_compiler(is_nvidia: bool) -> Compiler | None:
    prefix = "nvrtc" if is_nvidia else "hiprtc"
    return _first_that_loads(lambda path: RuntimeCompiler(path, prefix), _library_paths(prefix))


@cache
def command_compiler(is_nvidia: bool) -> Compiler | None:
    return _first_that_loads(CommandCompiler, ["nvcc"] if is_nvidia else ["amdclang++", "clang"])


def available_compilers(arch: str) -> Iterator[Compiler]:
    for find in (runtime_compiler, command_compiler):
        if compiler := find(arch.startswith("sm_")):
            yield compiler
