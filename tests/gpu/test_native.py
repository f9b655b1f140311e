"""The CUDA and HIP sources on the host, in what the shared suite cannot reach."""

import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mxtensor._backends import interface, reference
from mxtensor._backends.examples import sample, sample_packed
from mxtensor._backends.interface import Epilogue, Problem, Product
from mxtensor._backends.native import decode, finish
from mxtensor._formats import FORMATS, MXFP4, NVFP4
from mxtensor._layouts import CANONICAL, SWIZZLED, Packed, pack_codes
from tests.support.ahead_of_time import CARDS
from tests.support.native_host import on_host
from tests.support.numerics import DTYPES, MAIN_FORMATS, assert_equal, assert_product

BOTH_WARPS = ["sm_90", "gfx942"]


def assert_matches(p, setting=None):
    out = decode.KERNEL.run(p._replace(settings=setting))
    assert out.dtype == p.epilogue.out_dtype
    assert_product(out, reference.product(p._replace(epilogue=p.epilogue._replace(out_dtype=torch.float64))))


@pytest.mark.parametrize("arch", BOTH_WARPS)
@pytest.mark.parametrize("name", MAIN_FORMATS)
@pytest.mark.slow_without_a_card
def test_every_code_under_every_scale_decodes_exactly(name, arch):
    format = FORMATS[name]
    # A row for each scale, and one code in each column, moved along from row to row to meet every position.
    count = 2**format.element.bits
    scale = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, max(count, 32) // format.block)
    codes = ((torch.arange(max(count, 32)) + torch.arange(256)[:, None]) % count).to(torch.uint8)
    values = torch.tensor(format.element.values)[codes.long()].double()
    values *= torch.tensor(format.scale.values, dtype=torch.float64)[:, None]
    # Leaves out what overflows or lies below bfloat16's last bit, and NaN elements. NaN scales stay.
    usable = (values.bfloat16().double() == values) | (values.isnan().all(1, keepdim=True))
    codes, values = codes * usable, torch.where(usable, values, 0)
    assert usable.float().mean() > 0.95
    global_scale = torch.ones(256, 1) if format.has_global_scale else None
    b = Packed(pack_codes(codes, format.element.bits), scale, global_scale, format, codes.shape[1])
    with on_host(arch):
        out = decode.KERNEL.run(Product(torch.eye(b.length, dtype=torch.bfloat16), b, Epilogue(torch.float32)))
    assert_equal(out.double(), values.T)


def every_setting():
    for arch, rows in product(BOTH_WARPS, (7, 13)):
        problem = Problem("product", CARDS[arch], NVFP4, torch.bfloat16, rows, 4096, columns=8192)
        for place, setting in enumerate(decode.candidates(problem)):
            yield pytest.param(arch, rows, setting, marks=[pytest.mark.slow] * (place > 0), id=f"{arch}-{setting[:]}")


@pytest.mark.parametrize("arch, rows, setting", list(every_setting()))
def test_each_setting_over_several_rounds_of_its_pipeline(arch, rows, setting):
    depth = 128 * setting.warps * (2 * setting.stages + 1) + 96
    with on_host(arch):
        for layout in (CANONICAL, SWIZZLED):
            b = sample_packed(NVFP4, 45, depth).arranged(layout)
            assert_matches(
                Product(sample(rows, depth, dtype=torch.bfloat16), b, Epilogue(torch.float32, sample(45))), setting
            )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ragged_rows_on_64_lanes(dtype):
    with on_host("gfx942"):
        assert_matches(Product(sample(11, 171, dtype=dtype), sample_packed(NVFP4, 19, 171), Epilogue(dtype)))


@pytest.mark.parametrize("shifted", ["activations", "data", "scale"])
def test_misaligned_views(shifted):
    def shift(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)

    a, b = sample(2, 64, dtype=torch.bfloat16), sample_packed(NVFP4, 16, 64)
    a, b = (shift(a), b) if shifted == "activations" else (a, b._replace(**{shifted: shift(getattr(b, shifted))}))
    with on_host("sm_90"):
        assert_matches(Product(a, b, Epilogue(torch.bfloat16)))


@pytest.mark.parametrize("strides", [(2**32 + 16, 32, 1), (32, 2**32 + 16, 1)], ids=["experts", "rows"])
def test_parts_more_than_4_gib_apart(strides):
    b = sample_packed(MXFP4, 2, 2, 64)
    far = torch.empty_strided(b.data.shape, strides, dtype=torch.uint8).copy_(b.data)  # Only two pages are touched.
    offsets = torch.tensor([1, 3], dtype=torch.int32)
    with on_host("sm_90"):
        assert_matches(
            Product(sample(3, 64, dtype=torch.bfloat16), b._replace(data=far), Epilogue(torch.float32), offsets)
        )


@settings(max_examples=30)
@given(
    counts=st.lists(st.sampled_from([0, 0, 0, 1, 1, 2, 8, 9, 17]), min_size=1, max_size=12),
    unused=st.integers(0, 3),
    arch=st.sampled_from(BOTH_WARPS),
    layout=st.sampled_from([CANONICAL, SWIZZLED]),
)
def test_any_grouping(counts, unused, arch, layout):
    a, b = sample(sum(counts) + unused, 64, dtype=torch.bfloat16), sample_packed(NVFP4, len(counts), 20, 64)
    a[sum(counts) :] = torch.nan
    offsets = torch.tensor(counts).cumsum(0, dtype=torch.int32)
    with on_host(arch):
        assert_matches(Product(a, b.arranged(layout), Epilogue(torch.float32), offsets), decode.Settings(8, 2, 4, 2, 1))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_infinite_activation_keeps_its_sign(dtype):
    a, b = torch.zeros(1, 32, dtype=dtype), torch.tensor([[1.0], [-1.0]]).expand(2, 32)
    a[0, 3] = torch.inf
    packed = Packed(*reference.quantize(b, MXFP4, "even", None), None, MXFP4, 32)
    with on_host("sm_90"):
        assert decode.KERNEL.run(Product(a, packed, Epilogue(dtype))).tolist() == [[torch.inf, -torch.inf]]


@pytest.mark.parametrize("run", [finish.finish, interface.finish], ids=["native", "reference"])
@pytest.mark.parametrize("out_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("sums_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_finish(run, sums_dtype, out_dtype):
    sums, bias = sample(6, 2056, dtype=sums_dtype), sample(6, 1, dtype=torch.float16)
    # Some of these overflow if the larger scale comes first.
    row_scale, column_scale = sample(6, 1).abs() * 1e33, sample(3, 2056, 1).abs() * 1e-38
    sums *= 1e5
    factors = row_scale.double() * column_scale[[0, 0, 2, 2, 2, 2], :, 0].double()
    expected = 0.5 * sums.double() * factors - 3 * bias.double()
    sums[5], expected[5] = torch.nan, 0
    offsets = torch.tensor([2, 2, 5], dtype=torch.int32)
    with on_host("sm_100"):
        out = run(sums, Epilogue(out_dtype, bias, 0.5, -3, row_scale, column_scale), offsets)
    assert out.dtype == out_dtype
    assert_product(out, expected)


@pytest.mark.parametrize("extent", ["sample", pytest.param("all", marks=pytest.mark.slow)])
@pytest.mark.slow_without_a_card
def test_no_access_leaves_a_tensor(extent):
    with on_host("sm_90"):
        names = ("libasan.so", "libstdc++.so")
        paths = [subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip() for name in names]
    if not all(map(os.path.isabs, paths)):
        pytest.skip("g++ has no AddressSanitizer here")
    sanitizer = {"LD_PRELOAD": " ".join(paths), "ASAN_OPTIONS": "detect_leaks=0:halt_on_error=0:symbolize=0"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.gpu.sanitized", extent],
        env={**os.environ, **sanitizer, "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    real, marker, control = done.stderr.partition("CONTROL")
    assert marker and "ERROR" not in real and "runtime error" not in real, real[-3000:]
    assert "heap-buffer-overflow" in control, "the sanitizer missed an overrun that was planted"
