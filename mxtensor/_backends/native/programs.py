"""Compiles each variant of a kernel once, and keeps it on disk."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from mxtensor._backends.interface import Device
from mxtensor._backends.native import driver
from mxtensor._backends.native.compilers import CompileError, Compiler, available_compilers

CACHE_VERSION = 1
DIGEST_BYTES = 32

Launcher = Callable[[driver.Geometry, bytes], None]


class Program(NamedTuple):
    """The kernel `mx_<name>` in `<name>.cu`, with the values of its macros."""

    name: str
    macros: tuple[tuple[str, int], ...] = ()
    is_specific: bool = False  # It uses instructions that later architectures lack.

    @staticmethod
    def of(name: str, is_specific: bool = False, **macros: int) -> Program:
        return Program(name, tuple((key.upper(), int(value)) for key, value in macros.items()), is_specific)

    def target(self, arch: str) -> str:
        return f"{arch}a" if self.is_specific else arch

    @property
    def source(self) -> Path:
        return source_folder() / f"{self.name}.cu"

    @property
    def options(self) -> list[str]:
        return [f"-DMX_{name}={value}" for name, value in self.macros]


def source_folder() -> Path:
    """Beside this file in a wheel, and at the top of a checkout."""
    here = Path(__file__).resolve().parent
    return here / "sources" if (here / "sources").is_dir() else here.parents[2] / "kernels" / "gpu"


def cache_root() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("MXTENSOR_CACHE_DIR") or Path(home, "mxtensor"))


def cache_folder() -> Path:
    return cache_root() / f"kernels-v{CACHE_VERSION}"


def _cache_path(program: Program, arch: str, compiler: Compiler) -> Path:
    key = hashlib.sha256(repr((program, compiler.identity)).encode())
    for path in (program.source, *sorted(source_folder().glob("*.h"))):
        key.update(path.read_bytes())
    return cache_folder() / f"{program.name}-{arch}-{key.hexdigest()[:32]}.bin"


def _read(path: Path) -> bytes | None:
    """An entry is its digest and then the code, since a driver may crash on a damaged image."""
    with suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[DIGEST_BYTES:]).digest() == entry[:DIGEST_BYTES]:
            return entry[DIGEST_BYTES:]
    return None


def _write(path: Path, image: bytes) -> None:
    """Other processes see all of an entry or none. A cache that cannot be written only costs time."""
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(hashlib.sha256(image).digest() + image)
            draft.replace(path)


def build(program: Program, arch: str) -> bytes:
    errors = []
    for compiler in available_compilers(arch):
        path = _cache_path(program, arch, compiler)
        image = _read(path)
        if image is None:
            try:
                image = compiler.compile(program.source, program.target(arch), program.options)
            except CompileError as error:
                errors.append(str(error))
                continue
            _write(path, image)
        return image
    remedy = "nvidia-cuda-nvrtc, or put nvcc" if arch.startswith("sm_") else "ROCm's hipRTC, or put clang"
    raise CompileError("\n".join(errors) or f"there is no compiler for {arch}; install {remedy} on PATH")


@cache
def launcher(program: Program, device: Device) -> Launcher:
    function = driver.CudaFunction if device.capability else driver.HipFunction
    return function(build(program, device.arch), f"mx_{program.name}", device)
