"""The CUDA and HIP sources compile to good code for every card, and compiled code is cached safely."""

import os
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from unittest import mock

import pytest
import torch

import mxtensor as mx
from mxtensor._backends.interface import Problem
from mxtensor._backends.native import compilers, decode, driver, expand, finish, matmul, mixed, programs
from mxtensor._backends.native.arguments import card_declines
from mxtensor._formats import FLOAT_DTYPES, MXFP4, MXFP8, NVFP4
from tests.support import sass
from tests.support.ahead_of_time import CARDS, cuobjdump
from tests.support.gpu import posing_as
from tests.triton_kernels.test_binaries import GPT_OSS_20B, LLAMA_3_8B, TOKENS, run_layers

NVIDIA = [arch for arch in CARDS if arch.startswith("sm_")]
AMD = [arch for arch in CARDS if arch.startswith("gfx")]


def compiler_for(arch, kind):
    if kind == "runtime":
        path = None if arch in NVIDIA else os.environ.get("MXTENSOR_TEST_HIPRTC")
        found = compilers.RuntimeCompiler(path, "hiprtc") if path else compilers.runtime_compiler(arch in NVIDIA)
        return found or pytest.skip("needs NVRTC" if arch in NVIDIA else "needs hipRTC; set MXTENSOR_TEST_HIPRTC")
    if arch in NVIDIA:
        return compilers.command_compiler(True) or pytest.skip("needs nvcc on PATH")
    clang = os.environ.get("MXTENSOR_TEST_CLANG") or shutil.which("amdclang++") or shutil.which("clang")
    found = clang and compilers.CommandCompiler(clang)
    if not found or int(re.search(r"version (\d+)", found.identity)[1]) < 20:
        pytest.skip("needs clang 20 or later, on PATH or in MXTENSOR_TEST_CLANG")
    return found


def assert_waits_before_reading(code, arch):
    """From sm_90 on a kernel may start early, and ptxas is free to move a read-only load."""
    if CARDS[arch].capability >= 90:
        before, wait, _ = code.partition("ACQBULK")
        assert wait and not re.search(r"\b(LDG|STG|UTMALDG)\b", before)


def nvidia_code(compiler, program, arch):
    triton = pytest.importorskip("triton", reason="Triton brings the disassembler")
    cubin = compiler.compile(program.source, program.target(arch), program.options)
    usage = cuobjdump(cubin, "-res-usage")
    assert f"Function mx_{program.name}:" in usage
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", "-ndf", file.name], text=True)
    assert_waits_before_reading(code, arch)
    return code, *(int(re.search(rf"{field}:(\d+)", usage)[1]) for field in ("STACK", "SHARED"))


def amd_code(compiler, program, arch):
    code = compiler.compile(program.source, arch, [*program.options, "-S"]).decode()
    assert ".amdhsa_float_denorm_mode_32 3" in code, "the smallest codes pass through float32 as subnormals"
    fields = ("private_segment_fixed_size", "vgpr_spill_count", "group_segment_fixed_size")
    scratch, spills, shared = (int(re.search(rf"\.{field}:\s*(\d+)", code)[1]) for field in fields)
    return code, scratch + spills, shared


def check(program, arch, kind, wide_loads):
    code, spilled, shared = (nvidia_code if arch in NVIDIA else amd_code)(compiler_for(arch, kind), program, arch)
    assert spilled == 0 and shared <= 48 * 1024, program
    assert len(re.findall(r"LDG\S*\.128|global_load_dwordx4", code)) >= wide_loads, program
    if program.name == "decode":
        assert re.search(r"HMMA\.16816\.F32\.BF16|v_mfma_f32_16x16x16_bf16", code), program


def check_decode(arch, kind, format, dtype, setting):
    # Every chunk of weights, before the loop and in it, and the activations that meet it.
    weight_loads = 2 * setting.tiles * setting.stages * (2 if arch in NVIDIA else 1)
    input_loads = setting.stages * dtype.itemsize * 8 // format.element.bits
    check(decode.program(format, dtype, setting, True), arch, kind, weight_loads + input_loads)


def problem(arch, dtype=torch.bfloat16, rows=1, columns=16384):
    return Problem("product", CARDS[arch], NVFP4, dtype, rows, 4096, columns=columns)


def best_kind(arch):
    return "runtime" if arch in NVIDIA else "command"


@pytest.mark.parametrize("arch, format", list(zip(CARDS, [MXFP4, MXFP8, NVFP4] * 3, strict=False)), ids=str)
def test_the_usual_decode_kernel(arch, format):
    setting = decode.choose_settings(problem(arch))
    check_decode(arch, best_kind(arch), format, torch.bfloat16, setting)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("format", [MXFP4, NVFP4, MXFP8], ids=str)
@pytest.mark.parametrize("arch", CARDS)
def test_every_decode_kernel_that_can_be_chosen(arch, format, dtype):
    problems = [problem(arch, dtype, rows, columns) for rows in (1, 16) for columns in range(16, 2**17, 64)]
    assert all(decode.choose_settings(each) in decode.candidates(each) for each in problems)
    for setting in set(map(decode.choose_settings, problems)):
        check_decode(arch, best_kind(arch), format, dtype, setting)
    check(decode.program(format, dtype, decode.RAGGED, False), arch, best_kind(arch), wide_loads=0)


@pytest.mark.parametrize(
    "arch", ["sm_110", "sm_121", *(pytest.param(a, marks=pytest.mark.slow) for a in ("sm_86", "sm_87", "sm_103"))]
)
def test_cards_outside_the_table_get_code_too(arch):
    case = replace(problem("sm_120", rows=16), device=replace(CARDS["sm_120"], arch=arch))
    assert decode.declines(case) is None and card_declines(case) is None
    for program in (decode.program(NVFP4, torch.bfloat16, decode.choose_settings(case), True), finish.PROGRAM):
        assert compiler_for("sm_120", "runtime").compile(program.source, arch, program.options).startswith(b"\x7fELF")


def quick_on(*archs):
    return [pytest.param(arch, marks=[] if arch in archs else [pytest.mark.slow]) for arch in CARDS]


@pytest.mark.parametrize("arch", quick_on("sm_100", "gfx950"))
def test_the_epilogue(arch):
    check(finish.PROGRAM, arch, best_kind(arch), wide_loads=2)


def tile_programs():
    """Each one's card and tensor-core instruction. The first of each source is quick."""
    for format, tile in product((NVFP4, MXFP4, MXFP8), mixed.TILES):
        yield mixed.program(format, tile, CARDS["sm_90"]), "sm_90", f"HGMMA.64x{tile.tokens}x16.F32.BF16"
    yield matmul.WARPGROUPS.program(is_e4m3=True), "sm_90", "QGMMA.64x128x32.F32.E4M3.E4M3"
    yield matmul.WARPGROUPS.program(is_e4m3=False), "sm_90", "HGMMA.64x128x16.F32.BF16"
    yield matmul.WARPS.program(is_e4m3=True), "sm_89", "QMMA.16832.F32.E4M3.E4M3"
    yield matmul.WARPS.program(is_e4m3=False), "sm_89", "HMMA.16816.F32.BF16"


def first_of_each_source(cases):
    seen = set()
    for program, *rest in cases:
        name = "-".join([program.name, *(str(value) for _, value in program.macros)])
        yield pytest.param(program, *rest, marks=[pytest.mark.slow] * (program.name in seen), id=name)
        seen.add(program.name)


@pytest.mark.parametrize("kind", ["runtime", pytest.param("command", marks=pytest.mark.slow)])
@pytest.mark.parametrize("program, arch, instruction", list(first_of_each_source(tile_programs())))
def test_tile_kernels_keep_their_loop_in_registers_and_race_for_none(program, arch, instruction, kind):
    pytest.importorskip("triton", reason="Triton brings the disassembler")
    cubin = compiler_for(arch, kind).compile(program.source, program.target(arch), program.options)
    text = cuobjdump(cubin, "-sass")
    assert_waits_before_reading(text, arch)
    code = sass.parse(text)
    names = [each.name for each in sass.main_loop(code)]
    assert any(name.startswith(instruction) for name in names)
    assert not any(name.startswith(("LDL", "STL")) for name in names)
    assert sass.wgmma_races(code) == []
    # ptxas waits after each product where it cannot prove that they may overlap.
    assert 4 * sum("DEPBAR" in name for name in names) <= sum("MMA" in name for name in names)


def expansions():
    for format, dtype in product((MXFP8, MXFP4, NVFP4), (None, *FLOAT_DTYPES)):
        if not format.has_global_scale:
            yield from ((expand.program(format, dtype, to_e4m3=True), arch) for arch in ("sm_90", "sm_89"))
        yield expand.program(format, dtype, to_e4m3=False), "sm_80"


@pytest.mark.parametrize("program, arch", list(first_of_each_source(expansions())))
def test_expansions_write_16_bytes_at_a_time(program, arch):
    code, _, _ = nvidia_code(compiler_for(arch, "runtime"), program, arch)
    assert re.search(r"STG\S*\.128", code) and not re.search(r"STG\S*\.U(8|16)", code)


@pytest.mark.parametrize("layers, name", [(LLAMA_3_8B, "nvfp4"), (GPT_OSS_20B, "mxfp4")], ids=["llama", "gpt-oss"])
def test_on_sm_90_a_model_needs_at_most_12_binaries_and_no_triton(layers, name):
    built = set()
    with (
        posing_as("sm_90", "meta"),
        mx.use_backends("native"),
        mock.patch.object(programs, "launcher", lambda program, device: built.add(program) or (lambda *_: None)),
        mock.patch.object(driver, "tensor_map", lambda *_: b""),
    ):
        run_layers(layers, name, None, [*range(1, 17), *TOKENS])
    assert {program.name for program in built} == {"decode", "mixed"} and len(built) <= 12


@pytest.mark.parametrize("arch", quick_on("sm_90", "gfx942"))
def test_the_other_compiler(arch):
    setting = decode.choose_settings(problem(arch))
    if arch in NVIDIA:
        return check_decode(arch, "command", NVFP4, torch.bfloat16, setting)
    program = decode.program(NVFP4, torch.bfloat16, setting, True)
    for kind in ("command", "runtime") if arch == "gfx942" else ("command",):  # gfx950 needs ROCm 7's hipRTC.
        image = compiler_for(arch, kind).compile(program.source, arch, program.options)
        assert image.startswith(b"\x7fELF") and b"mx_decode.kd" in image and arch.encode() in image


@pytest.mark.parametrize("arch, kind", list(product(["sm_90", "gfx942"], ["runtime", "command"])))
def test_a_refusal_quotes_the_compiler(arch, kind, tmp_path):
    source = tmp_path / "broken.cu"
    source.write_text("#error planted mistake\n")
    with pytest.raises(compilers.CompileError, match="planted mistake"):
        compiler_for(arch, kind).compile(source, arch, [])


class Counting:
    def __init__(self, identity="one", fails=False):
        self.identity, self.fails, self.count = identity, fails, 0

    def compile(self, source, arch, options):
        self.count += 1
        if self.fails:
            raise compilers.CompileError(f"{self.identity} is too old")
        return repr((self.identity, source.read_text(), arch, options)).encode()


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """The compilers that `build` finds, with sources and a cache of the test's own."""
    found = [Counting()]
    sources = shutil.copytree(programs.source_folder(), tmp_path / "sources")
    monkeypatch.setenv("MXTENSOR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(programs, "source_folder", lambda: sources)
    monkeypatch.setattr(programs, "available_compilers", lambda arch: found)
    return found


def test_the_cache_is_used_until_anything_changes(installed):
    (compiler,) = installed
    assert programs.build(finish.PROGRAM, "sm_90") == programs.build(finish.PROGRAM, "sm_90")
    assert compiler.count == 1
    programs.build(finish.PROGRAM, "sm_80")
    programs.build(finish.PROGRAM._replace(macros=(("THREADS", 64),)), "sm_90")
    for name in ("finish.cu", "platform.h"):
        (programs.source_folder() / name).write_text("// Edited.")
        programs.build(finish.PROGRAM, "sm_90")
    compiler.identity = "newer"
    programs.build(finish.PROGRAM, "sm_90")
    assert compiler.count == 6


@pytest.mark.parametrize("damage", [lambda entry: b"", lambda entry: entry[:-1], lambda entry: entry[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(installed, damage):
    image = programs.build(finish.PROGRAM, "sm_90")
    (path,) = programs.cache_folder().iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert programs.build(finish.PROGRAM, "sm_90") == programs.build(finish.PROGRAM, "sm_90") == image
    assert installed[0].count == 2


def test_racing_builds_leave_one_whole_entry(installed):
    with ThreadPoolExecutor(8) as pool:
        (image,) = set(pool.map(lambda _: programs.build(finish.PROGRAM, "sm_90"), range(32)))
    (path,) = programs.cache_folder().iterdir()
    assert path.read_bytes().endswith(image)


def test_a_cache_that_cannot_be_written_is_no_error(installed, tmp_path):
    (tmp_path / "cache").write_text("a file, where a folder should be")
    assert programs.build(finish.PROGRAM, "sm_90").startswith(b"('one'")


def test_the_next_compiler_is_tried_and_the_last_error_has_a_remedy(installed):
    installed[:] = Counting("first", fails=True), Counting("second")
    assert programs.build(finish.PROGRAM, "sm_90").startswith(b"('second'")
    installed.pop()
    with pytest.raises(compilers.CompileError, match="first is too old"):
        programs.build(finish.PROGRAM, "sm_90")
    installed.clear()
    with pytest.raises(compilers.CompileError, match="install nvidia-cuda-nvrtc"):
        programs.build(finish.PROGRAM, "sm_90")
