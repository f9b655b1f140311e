"""Builds of the CPU core that cannot load into this process: for other processors, and with sanitizers."""

import ctypes
import hashlib
import platform
import shutil
import struct
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import pytest
import torch

from mxtensor._backends.cpu import core, operators
from tests.support.backends import Backend

HERE = Path(__file__).parent / "remote"
ROOT = HERE.parents[2]
KERNELS = ROOT / "kernels" / "cpu"
SANITIZE = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")


@dataclass(frozen=True)
class Build:
    instruction_set: str
    flags: tuple[str, ...]
    compiler: str = "g++"
    launcher: tuple[str, ...] = ()
    header: str = "/usr/include"
    packages: str = "g++"


BUILDS = {
    "sanitized": Build("avx2", ("-march=haswell", "-Og", *SANITIZE)),
    "simde-avx512": Build(
        "avx512",
        ("-march=haswell", "-Og", "-Wno-psabi", "-include", str(HERE / "emulated_avx512.h")),
        header="/usr/include/simde",
        packages="libsimde-dev",
    ),
    "qemu-neon": Build(
        "neon",
        ("-march=armv8.2-a+dotprod", "-O3"),
        "aarch64-linux-gnu-g++",
        ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"),
        packages="g++-aarch64-linux-gnu qemu-user",
    ),
}


def compiled(build):
    sources = sorted([*KERNELS.iterdir(), *HERE.iterdir()])
    digest = hashlib.sha256(repr(build).encode() + b"".join(path.read_bytes() for path in sources)).hexdigest()
    program = ROOT / "build" / "remote" / f"{build.instruction_set}-{digest[:12]}"
    program.parent.mkdir(parents=True, exist_ok=True)
    with pytest.importorskip("filelock").FileLock(f"{program}.lock"):
        if not program.exists():
            # Under the name of the portable build, it is chosen whatever the processor reports.
            options = ["-std=c++17", "-ffp-contract=off", "-fno-strict-aliasing", "-rdynamic", "-DMX_ISA=portable"]
            files = [path for path in sources if path.suffix == ".cpp"]
            command = [build.compiler, *options, f"-DMX_ISA_{build.instruction_set}", *build.flags, *files]
            subprocess.run([*command, "-ldl", "-o", program], check=True)
    return program


@cache
def server(build):
    tools = [build.compiler, *build.launcher[:1]]
    if platform.machine() != "x86_64" or not all(map(shutil.which, tools)) or not Path(build.header).exists():
        pytest.skip(f"needs x86-64 Linux with the packages {build.packages}")
    process = subprocess.Popen([*build.launcher, compiled(build)], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline().decode().strip() == build.instruction_set
    return process


def sized(data):
    return struct.pack("Q", len(data)) + data


@contextmanager
def forwarded(build):
    """Sends each call of the core to the build's server, with the storages whose addresses were taken for it."""
    process, storages, data_ptr = server(build), {}, torch.Tensor.data_ptr

    def noted(tensor):
        storage = tensor.untyped_storage()
        if not tensor.is_meta:  # Its address is 0, so the server would take every small number for a pointer into it.
            storages[storage.data_ptr(), storage.nbytes()] = storage
        return data_ptr(tensor)

    def call(name, arguments):
        buffers = [struct.pack("Q", address) + sized(ctypes.string_at(address, size)) for address, size in storages]
        process.stdin.write(
            sized(name.encode()) + sized(arguments) + struct.pack("Q", len(buffers)) + b"".join(buffers)
        )
        process.stdin.flush()
        if process.stdout.read(1) != b".":
            server.cache_clear()
            pytest.fail(f"{name} stopped the {build.instruction_set} server; its report is on standard error")
        for address, size in storages:
            ctypes.memmove(address, process.stdout.read(size), size)
        storages.clear()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "data_ptr", noted)
        patch.setattr(core.loaded(), "call", call)
        patch.setattr(operators, "are_enabled", lambda: False)  # They would run this process's own kernels.
        yield


BACKENDS = [Backend(name, ("cpu",), setup=partial(forwarded, build), slow=True) for name, build in BUILDS.items()]
