"""`python -m benchmarks.gpu` must work the first time that it meets a card."""

import math
import re
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from unittest import mock

import pytest
import torch

from benchmarks import gpu, gpu_cases
from mxtensor._backends.native import decode
from mxtensor._backends.triton import triton_version
from tests.support.native_host import on_host

CPU = torch.device("cpu")
CASES = list(gpu_cases.cases(CPU, gpu_cases.SMALL))


def test_the_cpu_mode_runs_every_part(capfd):
    if torch.cuda.is_available():
        pytest.skip("with a card, Triton is not interpreted and the tests would not skip")
    assert gpu.main(["--cpu", "--seconds", "3000"]) == 0
    out = capfd.readouterr().out
    assert "FAILED" not in out and "out of time" not in out and re.search(r"\d+ skipped", out)
    for case in CASES:
        assert re.search(rf"{re.escape(case.name)} +[\d.]+ +[\d.]+ +[\d.]+", out)
        assert (f"{case.name}: {int(triton_version() is not None)} of" in out) == case.is_swept


def test_a_wrong_result_is_reported_and_not_timed(capsys):
    work = CASES[0].prepare()
    wrong = replace(CASES[0], prepare=lambda: work._replace(expected=2 * work.expected))
    assert not gpu.print_speeds([wrong, CASES[1]], CPU, math.inf)
    first, second = capsys.readouterr().out.splitlines()[-2:]
    assert "FAILED ArithmeticError: wrong by 0.5" in first and "FAILED" not in second


def test_nothing_starts_after_the_time_limit(capsys):
    untouchable = [replace(CASES[0], prepare=pytest.fail)]
    gpu.print_speeds(untouchable, CPU, 0)
    gpu.print_sweeps(untouchable, CPU, 0)
    assert capsys.readouterr().out.count("out of time") == 2


def test_a_setting_that_fails_does_not_spoil_the_next():
    with on_host("sm_90"):
        work = CASES[0].prepare()
        good = next(trial for trial in gpu.trials(work.problem) if trial[0] == "native")
        unfit = "native", decode.Settings(tiles=3, warps=4, stages=1), decode.forcing
        assert gpu.try_setting(work, unfit, CPU, rounds=1).startswith("FAILED")
        assert isinstance(gpu.try_setting(work, good, CPU, rounds=1), float)


@pytest.mark.parametrize("in_graph, calls_a_sample", [(False, 6), (True, 33)])
def test_the_card_timer_divides_by_the_calls_between_its_events(in_graph, calls_a_sample):
    clock, captured = count(), []

    class Event:
        def __init__(self, enable_timing):
            self.synchronize = lambda: None

        def record(self):
            self.time = next(clock)

        def elapsed_time(self, end):
            return end.time - self.time - 1

    @contextmanager
    def capture(graph):
        start = next(clock)
        yield
        captured.append(next(clock) - start - 1)
        graph.replay = lambda: [next(clock) for _ in range(captured[0])]

    with mock.patch.multiple(torch.cuda, Event=Event, CUDAGraph=mock.Mock, graph=capture):
        assert gpu.timer([lambda: next(clock)] * 3, in_graph, torch.device("cuda"))() == 1
    assert captured == [calls_a_sample] * in_graph
