"""The CPU core under size, threads, forks and repetition."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import mxtensor as mx
from tests.support.numerics import assert_equal, assert_product, assert_same_bytes, exact, reference_quantize, varied

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, or forks")


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def status(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
@pytest.mark.slow_without_a_card
def test_more_than_2_to_the_31_elements(device):
    rows, depth = 2**19 + 64, 4096
    # Overlapping windows make every row different without taking the memory.
    w = torch.randn(rows * 8 + depth, dtype=torch.bfloat16, device=device).as_strided((rows, depth), (8, 1))
    q, x = mx.quantize(w, "mxfp8"), varied(1, depth).to(device)
    assert q.qdata.numel() > 2**31
    last = reference_quantize(w[-64:], "mxfp8")
    assert_same_bytes(q[-64:], last)
    assert_product(F.linear(x, q)[:, -64:], exact(x) @ exact(last).T)
    offsets = torch.arange(1, rows // 64 + 1, device=device).eq(rows // 64).int()
    assert_product(F.grouped_mm(x, q.view(-1, 64, depth).mT, offs=offsets), exact(x) @ exact(last).T)


@pytest.mark.parametrize("threads", [2, 5])
def test_results_do_not_depend_on_the_thread_count(threads, two_threads):
    w, inputs = varied(700, 600), [varied(rows, 600, dtype=torch.bfloat16) for rows in (1, 7, 90)]
    results = []
    for count in (1, threads):
        torch.set_num_threads(count)
        q = mx.quantize(w, "nvfp4")
        results.append([q.qdata, q.dequantize(), *(F.linear(x, q) for x in inputs)])
    for alone, shared in zip(*results, strict=True):
        assert_equal(shared, alone)


@linux_only
def test_the_core_starts_no_threads_of_its_own(two_threads):
    w = varied(512, 512)
    w.sum()
    before = status("Threads")
    F.linear(w, mx.quantize(w, "mxfp4"))
    assert status("Threads") <= before


def test_calls_from_several_threads(two_threads):
    def work(case):
        x, w = case
        return F.linear(x, mx.quantize(w, "nvfp4"))

    cases = [(varied(1 + 3 * i, 64 + 50 * i, dtype=torch.bfloat16), varied(300, 64 + 50 * i)) for i in range(8)]
    expected = list(map(work, cases))
    with ThreadPoolExecutor(4) as pool:
        for actual, wanted in zip(pool.map(work, cases * 5), expected * 5, strict=True):
            assert_equal(actual, wanted)


@linux_only
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_forked_data_loader_workers_compute_and_return_packed_tensors(two_threads):
    inputs, q = [varied(300, 512) for _ in range(4)], mx.quantize(varied(256, 512), "mxfp4")

    def work(x):
        return mx.quantize(F.linear(x, q), "nvfp4")

    expected = list(map(work, inputs))  # The parent's thread pool is running when it forks.
    loader = torch.utils.data.DataLoader(
        inputs, batch_size=None, collate_fn=work, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    for actual, wanted in zip(loader, expected, strict=True):
        assert_same_bytes(actual, wanted)


@linux_only
@pytest.mark.slow
def test_memory_is_flat_over_ten_thousand_calls():
    w, x = varied(64, 256), varied(16, 256, dtype=torch.bfloat16)

    def calls(count):
        for i in range(count):
            F.linear(x[: 1 + i % 16], mx.quantize(w, "mxfp4")[i % 8 :])
        gc.collect()
        return status("RssAnon"), len(gc.get_objects())

    (kilobytes, objects), (kilobytes_after, objects_after) = calls(500), calls(10_000)
    assert kilobytes_after - kilobytes < 4096  # One leaked result a call would be over 10 MB.
    assert objects_after - objects < 1000
