"""Compiles Triton kernels for cards that are not here, from the arguments that their launchers pass.

    def launches(format):  # A module-level function. Its tensors are CPU or meta ones, and nothing runs.
        casts.quantize(torch.empty(256, 256), Format.named(format), "floor", None)

    (kernel,) = compiled("sm_90", launches, "mxfp4")
    kernel.check(wide_loads=True)

The work happens in one long-lived process, because compiling needs TRITON_INTERPRET unset.
"""

import multiprocessing
import os
import re
import subprocess
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from unittest import mock

import pytest
import torch

from mxtensor._backends.interface import DESCRIPTIONS, Device
from mxtensor._backends.triton.support import triton_version
from tests.support import sass

CARDS = {
    arch: Device("cuda", 0, arch, processors, kibibytes * 1024)
    for arch, processors, kibibytes in [
        ("sm_80", 108, 163),
        ("sm_89", 128, 99),
        ("sm_90", 132, 227),
        ("sm_100", 148, 227),
        ("sm_120", 170, 99),
        ("gfx942", 304, 64),
        ("gfx950", 256, 160),
    ]
}
# Kernels are only held to compile for these, and to fit their shared memory.
OTHER_CARDS = {
    arch: Device("cuda", 0, arch, processors, kibibytes * 1024)
    for arch, processors, kibibytes in [
        ("sm_86", 84, 99),
        ("sm_103", 148, 227),
        ("sm_110", 20, 227),
        ("sm_121", 48, 99),
        ("gfx908", 120, 64),
        ("gfx90a", 104, 64),
        ("gfx1030", 40, 64),
        ("gfx1100", 48, 64),
        ("gfx1151", 20, 64),
        ("gfx1201", 32, 64),
    ]
}
WIDE_LOAD = r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\.cg\S* .*, (0x10|16)\b|(global|buffer)_load\w*_dwordx4"


@dataclass(frozen=True)
class Compiled:
    name: str
    arch: str
    assembly: str  # PTX or AMDGCN.
    binary: bytes
    shared_memory: int
    registers: int
    spilled: int

    def has(self, pattern):
        return re.search(pattern, self.assembly) is not None

    def instructions(self):
        return sass.parse(cuobjdump(self.binary, "-sass"))

    def check(self, instruction=None, wide_loads=True):
        where = f"{self.name} on {self.arch}"
        assert self.spilled == 0, f"{where} spills {self.spilled}, with {self.registers} registers"
        assert self.shared_memory <= CARDS[self.arch].shared_memory, f"{where} needs {self.shared_memory} bytes"
        assert not wide_loads or self.has(WIDE_LOAD), f"{where} has no 16-byte load"
        assert instruction is None or self.has(instruction), f"{where} has no {instruction}"


def compiled(arch, function, *arguments, **keywords):
    """Every kernel that `function` launches, compiled for `arch`."""
    return uninterpreted(compile_here, arch, function, *arguments, **keywords)


def uninterpreted(function, *arguments, **keywords):
    """Calls a module-level function in the process where Triton compiles."""
    if triton_version() is None:
        pytest.skip("Triton is not installed")
    return _worker().submit(function, *arguments, **keywords).result()


@cache
def _worker():
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0", TRITON_DEFAULT_FP_FUSION="0"):
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        pool.submit(int).result()  # Starts it while the variable is set.
    return pool


def compile_here(arch, function, *arguments, **keywords):
    from mxtensor._backends.triton.launch import recording

    card = (OTHER_CARDS | CARDS)[arch]
    posing = {torch.device(place): card for place in ("cpu", "meta")}
    with mock.patch.dict(DESCRIPTIONS, posing), recording() as launches:
        function(*arguments, **keywords)
    try:
        return [_describe(_compile(launch, card), arch) for launch in launches]
    except Exception as error:  # Triton's own errors do not survive pickling.
        raise RuntimeError(f"compiling for {arch} failed:\n{traceback.format_exc()}") from error


def _bind(launch, card):
    """What JITFunction.run does, with the target given instead of read from a driver."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import create_function_from_signature

    lanes = 64 if card.arch.startswith("gfx9") else 32
    backend = make_backend(GPUTarget("cuda" if card.capability else "hip", card.capability or card.arch, lanes))
    bind = create_function_from_signature(launch.kernel.signature, launch.kernel.params, backend)
    return backend, bind(*launch.stand_ins(), **launch.keywords)


def binary_of(launch, card):
    """Names the binary that a launch needs, as Triton's own cache does, without compiling it."""
    _, (_, specialization, options) = _bind(launch, card)
    return f"{launch.kernel.__name__} {specialization} {options}"


def _compile(launch, card):
    import triton
    from triton.compiler import ASTSource

    backend, bound = _bind(launch, card)
    options, *source = launch.kernel._pack_args(backend, launch.keywords, *bound)
    return triton.compile(ASTSource(launch.kernel, *source), target=backend.target, options=options.__dict__)


def _describe(kernel, arch):
    if "amdgcn" in kernel.asm:
        assembly, binary = kernel.asm["amdgcn"], kernel.asm["hsaco"]
        usage, fields = assembly, (r"\.vgpr_count:\s*(\d+)", r"\.vgpr_spill_count:\s*(\d+)")
    else:
        assembly, binary = kernel.asm["ptx"], kernel.asm["cubin"]
        usage, fields = cuobjdump(binary, "-res-usage"), (r"REG:(\d+)", r"STACK:(\d+)")
    counts = [int(re.search(field, usage)[1]) for field in fields]
    return Compiled(kernel.name, arch, assembly, binary, kernel.metadata.shared, *counts)


def cuobjdump(binary, option):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)
