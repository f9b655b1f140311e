"""Everything to run on a card, with no network and within a time limit: tests, speeds, whole models.

python -m benchmarks.gpu          on the current GPU
python -m benchmarks.gpu --cpu    tiny sizes, only to show that this command works
"""

from __future__ import annotations

import argparse
import importlib.util
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from benchmarks import gpu_models
from benchmarks.gpu_cases import FULL, SMALL, Calls, Case, Work, cases
from benchmarks.timing import Timer, side_by_side
from mxtensor._backends.interface import describe_device
from mxtensor._backends.selection import explain_problem
from mxtensor._backends.triton.support import triton_version

ROOT = Path(__file__).parents[1]
CALLS_A_GRAPH = 32
# The most telling first. Only tests with `cuda` in their names are run.
TESTS = (
    "tests/gpu/test_on_cuda.py",
    "tests/gpu/test_native_tiles.py",
    "tests/triton_kernels/test_races.py",
    "tests/training/test_gpu.py",
    "tests/training/test_kernels.py",
    "tests/training/test_gated_kernels.py",
    "tests/backends",
)
PARTS = ("tests", "speeds", "models")
# The share of the time limit by which each part must end. The rest covers starting and the last compile.
TESTS_END, SPEEDS_END, MODELS_END = 0.6, 0.82, 0.95

Say = Callable[[str], None]
Row = tuple[float, float, float, str]  # Our time and the baseline's, in milliseconds; the ratio; a remark.


def timer(calls: Calls, in_graph: bool, place: torch.device) -> Timer:
    calls = calls * math.ceil((CALLS_A_GRAPH if in_graph else 4) / len(calls)) if place.type == "cuda" else calls[:1]

    def run() -> None:
        for call in calls:
            call()

    def on_host() -> float:
        start = time.perf_counter()
        run()
        return (time.perf_counter() - start) * 1e3

    if place.type != "cuda":
        return on_host
    run()
    graph = torch.cuda.CUDAGraph() if in_graph else None
    if graph is not None:
        with torch.cuda.graph(graph):
            run()
    repeat = run if graph is None else graph.replay

    def on_card() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        repeat()  # Keeps the card busy while the timed launches are queued.
        start.record()
        repeat()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / len(calls)

    return on_card


def checked_error(work: Work) -> float:
    actual, expected = work.values(work.ours[0]()).float(), work.expected.float()
    error = float((actual - expected).norm() / expected.norm())
    if not error <= work.tolerance:
        raise ArithmeticError(f"wrong by {error:.2g}")
    return error


def measure(case: Case, place: torch.device) -> Row:
    work = case.prepare()
    error = checked_error(work)
    times = side_by_side({name: timer(getattr(work, name), work.in_graph, place) for name in ("ours", "baseline")})
    kernel = "" if work.problem is None else f", {explain_problem(work.problem).kernel}"
    return (
        times["ours"],
        times["baseline"],
        work.share * times["baseline"] / times["ours"],
        f"error {error:.0e}{kernel}",
    )


def print_rows(rows: Iterable[tuple[str, float | None, Callable[[], Row]]], deadline: float, say: Say) -> bool:
    """Measures each in turn, and says whether all were."""
    say(f"{'':62}{'µs':>9}{'bf16 µs':>9}{'ratio':>7}{'target':>7}")
    passed = True
    for name, target, take in rows:
        try:
            if time.monotonic() >= deadline:
                raise TimeoutError("out of time")
            ours, baseline, ratio, remark = take()
            say(f"{name:62}{ours * 1e3:9.1f}{baseline * 1e3:9.1f}{ratio:7.2f}{target or '':>7}  {remark}")
        except Exception as error:  # One broken kernel must not cost the rest of a rare visit to a card.
            say(f"{name:62}FAILED {type(error).__name__}: {' '.join(str(error).split())[:300]}")
            passed = False
    return passed


def print_speeds(all_cases: Iterable[Case], place: torch.device, deadline: float, say: Say = print) -> bool:
    say("\nSpeed against bfloat16. For a cast, the ratio is the share of a copy's bandwidth.")
    return print_rows(((case.name, case.target, partial(measure, case, place)) for case in all_cases), deadline, say)


def run_tests(place: torch.device, deadline: float, say: Say) -> bool:
    paths = TESTS if place.type == "cuda" else TESTS[:1]
    command = [sys.executable, "-u", "-m", "pytest", "-q", "--tb=short", "-k", "cuda", *paths]
    if place.type == "cuda" and importlib.util.find_spec("xdist"):  # Most of their time goes on compiling.
        command += ["-n", str(min(os.cpu_count() or 1, 12))]
    say("\nTests")
    options = {"cwd": ROOT, "env": {**os.environ, "OMP_NUM_THREADS": "1"}, "text": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options) as tests:
        left = max(deadline - time.monotonic(), 1)
        # Once interrupted, pytest reports what it has.
        alarms = threading.Timer(left, tests.send_signal, [signal.SIGINT]), threading.Timer(left + 15, tests.kill)
        for alarm in alarms:
            alarm.start()
        for line in tests.stdout:
            say(line.rstrip())
        for alarm in alarms:
            alarm.cancel()
    if time.monotonic() > deadline:
        say("The tests were stopped at the time limit. Compiled kernels are cached, so another run gets further.")
    return tests.returncode == 0


def run_parts(parts: set[str], place: torch.device, seconds: float, say: Say) -> bool:
    start, passed, is_small = time.monotonic(), True, place.type == "cpu"
    with ExitStack() as stack:
        if "models" in parts:  # They are built and compiled while the tests run.
            models = stack.enter_context(gpu_models.Models(place, is_small, start + MODELS_END * seconds))
        if "tests" in parts:
            passed &= run_tests(place, start + TESTS_END * seconds, say)
        if "models" in parts:
            models.wait_until_ready(start + TESTS_END * seconds)
        if "speeds" in parts:
            passed &= print_speeds(cases(place, SMALL if is_small else FULL), place, start + SPEEDS_END * seconds, say)
            torch.cuda.empty_cache()
        if "models" in parts:
            say("\nWhole models with random weights: a token of `generate`, or a forward and backward pass.")
            passed &= print_rows(models.rows(), start + MODELS_END * seconds, say)
    say(f"\n{'Done' if passed else 'FAILED or unfinished'} in {time.monotonic() - start:.0f} s")
    return passed


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--seconds", type=float, default=540, help="the time limit; default: 540")
    parser.add_argument("--skip", nargs="+", default=[], choices=PARTS)
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "gpu.txt", help="gets each line as it is printed")
    options = parser.parse_args(arguments)
    if not options.cpu and not torch.cuda.is_available():
        parser.error("torch sees no GPU; pass --cpu to try this command without one")
    place = torch.device("cpu") if options.cpu else torch.device("cuda", torch.cuda.current_device())
    card = "these times mean nothing" if options.cpu else torch.cuda.get_device_name(place)
    torch.manual_seed(0)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    with options.out.open("w", encoding="utf-8") as results:

        def say(line: str) -> None:
            for file in (sys.stdout, results):
                print(line, file=file, flush=True)

        triton = ".".join(map(str, triton_version() or ["absent"]))
        say(f"{describe_device(place)}: {card}; torch {torch.__version__}, Triton {triton}")
        return 0 if run_parts(set(PARTS) - set(options.skip), place, options.seconds, say) else 1


if __name__ == "__main__":
    sys.exit(main())
