"""PyTorch's own samples of its operators give on packed tensors what they give on their dequantized twins."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("share", [0.1, pytest.param(1, marks=pytest.mark.slow)])
def test_samples(share):
    pytest.importorskip("expecttest")  # The samples import it.
    command = [sys.executable, "-X", "faulthandler", "-m", "tests.tensor.opinfo", "--share", str(share)]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
