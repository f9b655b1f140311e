"""`python -m benchmarks.gpu` must work the first time that it meets a card."""

import math
import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from unittest import mock

import pytest
import torch

from benchmarks import gpu, gpu_cases

CPU = torch.device("cpu")
CASES = list(gpu_cases.cases(CPU, gpu_cases.SMALL))
FIGURES = r" +[\d.]+ +[\d.]+ +[\d.]+"


def run_on_the_cpu(tmp_path, capfd, *skipped):
    if torch.cuda.is_available():
        pytest.skip("with a card, the tests would not skip")
    assert gpu.main(["--cpu", "--seconds", "3000", "--out", str(tmp_path / "results"), "--skip", *skipped]) == 0
    out = capfd.readouterr().out
    assert "FAILED" not in out and out == (tmp_path / "results").read_text()
    return out


@pytest.mark.slow_without_a_card
def test_the_cpu_mode_runs_the_tests_and_then_every_case(tmp_path, capfd):
    tests, speeds = run_on_the_cpu(tmp_path, capfd, "models").split("Speed against")
    assert re.search(r"\d+ skipped", tests)
    for case in CASES:
        assert re.search(re.escape(case.name) + FIGURES, speeds)


@pytest.mark.slow
def test_the_cpu_mode_runs_every_model(tmp_path, capfd):
    pytest.importorskip("transformers")
    out = run_on_the_cpu(tmp_path, capfd, "tests", "speeds")
    assert len(re.findall(r"(?:eager|compiled|tokens)" + FIGURES, out)) == 6


@pytest.mark.slow
def test_the_tests_for_a_card_are_found_without_the_cpu_core():
    hide = "from mxtensor._backends.cpu import core; core.load = lambda: 'there is no core'"
    code = f"import sys, pytest; {hide}; sys.exit(pytest.main(['-q', '--collect-only', '-k', 'cuda', *{gpu.TESTS}]))"
    done = subprocess.run([sys.executable, "-c", code], cwd=gpu.ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "test_on_cuda.py::" in done.stdout, done.stdout + done.stderr


def test_a_wrong_result_is_reported_and_not_timed(capsys):
    work = CASES[0].prepare()
    wrong = replace(CASES[0], prepare=lambda: work._replace(expected=2 * work.expected))
    assert not gpu.print_speeds([wrong, CASES[1]], CPU, math.inf)
    first, second = capsys.readouterr().out.splitlines()[-2:]
    assert "FAILED ArithmeticError: wrong by 0.5" in first and "FAILED" not in second


def test_nothing_starts_after_the_time_limit(capsys):
    assert not gpu.print_speeds([replace(CASES[0], prepare=pytest.fail)], CPU, 0)
    assert "out of time" in capsys.readouterr().out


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
