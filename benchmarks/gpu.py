"""Everything to run on a card, with no network and within a time limit: speeds, tests, launch settings.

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
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import islice, zip_longest
from pathlib import Path

import torch

import mxtensor as mx
from benchmarks.gpu_cases import FULL, SMALL, Calls, Case, Work, cases
from benchmarks.timing import Timer, print_table, side_by_side
from mxtensor._backends.interface import Problem, describe_device
from mxtensor._backends.native import decode
from mxtensor._backends.selection import explain_problem, forget_faults
from mxtensor._backends.triton import settings

ROOT = Path(__file__).parents[1]
CALLS_A_GRAPH = 32
# The share of the time limit by which each part must end. The rest covers starting and the last compile.
TABLE_END, TESTS_END, SWEEP_END = 0.4, 0.7, 0.92

Trial = tuple[str, object, Callable[..., AbstractContextManager[None]]]  # A backend, a setting, and how to force it.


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


def failure(error: Exception) -> str:
    return f"FAILED {type(error).__name__}: {' '.join(str(error).split())[:120]}"


def measure(case: Case, place: torch.device) -> list[object]:
    work = case.prepare()
    error = checked_error(work)
    times = side_by_side({name: timer(getattr(work, name), work.in_graph, place) for name in ("ours", "baseline")})
    ratio = work.share * times["baseline"] / times["ours"]
    kernel = "several" if work.problem is None else explain_problem(work.problem).kernel
    return [times["ours"] * 1e3, times["baseline"] * 1e3, ratio, case.target or "", f"{error:.0e}", kernel]


def print_speeds(all_cases: list[Case], place: torch.device, deadline: float) -> bool:
    rows: list[list[object]] = [["work", "µs", "bf16 µs", "ratio", "H100 target", "error", "kernel"]]
    for case in all_cases:
        try:
            row = measure(case, place) if time.monotonic() < deadline else ["not run: out of time"]
        except Exception as error:  # One broken kernel must not cost the rest of a rare visit to a card.
            row = [failure(error)]
        rows.append([case.name, *[""] * (len(rows[0]) - 1 - len(row)), *row])
    print_table("Speed against bfloat16. For a cast, the ratio is the share of a copy's bandwidth.", rows)
    return not any(str(row[-1]).startswith("FAILED") for row in rows)


def trials(problem: Problem) -> Iterator[Trial]:
    """The two backends in turn, so that a time limit cuts both alike."""
    native: list[Trial] = []
    triton: list[Trial] = []
    if problem.operation == "product" and decode.declines(problem) is None:
        native = [("native", setting, decode.forcing) for setting in decode.candidates(problem.device, torch.bfloat16)]
    with mx.use_backends("triton"):
        if explain_problem(problem).kernel is not None:
            triton = [("triton", setting, settings.override) for setting in settings.candidates(problem)]
    return (trial for pair in zip_longest(triton, native) for trial in pair if trial is not None)


def try_setting(work: Work, trial: Trial, place: torch.device, rounds: int) -> float | str:
    backend, setting, force = trial
    try:
        with mx.use_backends(backend), force(setting), warnings.catch_warnings():
            warnings.filterwarnings("error", r"\S+ failed on ")  # Or another kernel would be timed in its place.
            checked_error(work)
            return side_by_side({backend: timer(work.ours, work.in_graph, place)}, rounds)[backend] * 1e3
    except Exception as error:
        forget_faults()
        return failure(error)


def sweep(case: Case, place: torch.device, deadline: float, most: int | None = None) -> None:
    work, rounds = case.prepare(), 5 if place.type == "cuda" else 1
    assert work.problem is not None
    own = side_by_side({"own": timer(work.ours, work.in_graph, place)}, rounds)["own"] * 1e3
    results: list[tuple[float | str, object, object]] = [(own, explain_problem(work.problem).kernel, "as chosen")]
    waiting = list(trials(work.problem))
    for trial in islice(waiting, most):
        if time.monotonic() < deadline:
            results.append((try_setting(work, trial, place, rounds), *trial[:2]))
    results.sort(key=lambda result: math.inf if isinstance(result[0], str) else result[0])
    rows = [[backend, setting, result] for result, backend, setting in results]
    print_table(f"{case.name}: {len(results) - 1} of {len(waiting)} settings", [["backend", "setting", "µs"], *rows])


def print_sweeps(swept: list[Case], place: torch.device, deadline: float) -> None:
    for done, case in enumerate(swept):
        now = time.monotonic()
        if now >= deadline:
            return print(f"\n{len(swept) - done} sweeps not run: out of time")
        try:
            sweep(case, place, now + (deadline - now) / (len(swept) - done), None if place.type == "cuda" else 1)
        except Exception as error:
            print(f"\n{case.name}: {failure(error)}")


def run_tests(place: torch.device, deadline: float) -> bool:
    """Every test with `cuda` in its name, in processes of their own."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", "cuda", "tests/gpu/test_on_cuda.py"]
    if place.type == "cuda":
        torch.cuda.empty_cache()
        command += [str(path) for path in sorted(ROOT.glob("tests/**/test_*.py")) if _may_use_a_card(path)]
        if importlib.util.find_spec("xdist"):  # Most of their time goes on compiling.
            command += ["-n", str(min(os.cpu_count() or 1, 12))]
    print("\nTests", flush=True)
    with subprocess.Popen(command, cwd=ROOT, env={**os.environ, "OMP_NUM_THREADS": "1"}) as tests:
        try:
            return tests.wait(max(deadline - time.monotonic(), 1)) == 0
        except subprocess.TimeoutExpired:
            tests.send_signal(signal.SIGINT)  # pytest then reports what it has.
            try:
                tests.wait(15)
            except subprocess.TimeoutExpired:
                tests.kill()
    print("The tests were stopped at the time limit. Compiled kernels are cached, so another run gets further.")
    return False


def _may_use_a_card(path: Path) -> bool:
    text = path.read_text()
    return path.name != "test_on_cuda.py" and ("cuda" in text or "backend" in text)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--seconds", type=float, default=470, help="the time limit; default: 470")
    parser.add_argument("--skip", nargs="+", default=[], choices=["speeds", "tests", "sweeps"])
    options, start = parser.parse_args(arguments), time.monotonic()
    if options.cpu:
        os.environ.setdefault("TRITON_INTERPRET", "1")
    elif not torch.cuda.is_available():
        parser.error("torch sees no GPU; pass --cpu to try this command without one")
    place = torch.device("cpu") if options.cpu else torch.device("cuda", torch.cuda.current_device())
    card = "these times mean nothing" if options.cpu else torch.cuda.get_device_name(place)
    print(f"{describe_device(place)}: {card}; torch {torch.__version__}", flush=True)
    torch.manual_seed(0)
    all_cases, passed = list(cases(place, SMALL if options.cpu else FULL)), True
    if "speeds" not in options.skip:
        passed &= print_speeds(all_cases, place, start + TABLE_END * options.seconds)
    if "tests" not in options.skip:
        passed &= run_tests(place, start + (SWEEP_END if "sweeps" in options.skip else TESTS_END) * options.seconds)
    if "sweeps" not in options.skip:
        print_sweeps([case for case in all_cases if case.is_swept], place, start + SWEEP_END * options.seconds)
    print(f"\n{'Done' if passed else 'FAILED or unfinished'} in {time.monotonic() - start:.0f} s")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
