"""vLLM, in a process and an environment of its own, and its comparison with `mx.load`."""

import json
import statistics
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import mxtensor as mx
from tests.support.numerics import is_packed

ROOT = Path(__file__).parents[2]
TOKENS = list(range(5, 37))
# Of float32 arithmetic in another order. Rounding the weights to 8 bits moves the logits over ten times as far.
EXACT = 1e-3


class Served(NamedTuple):
    """What vLLM made of a folder."""

    refusal: str | None = None  # Why it did not load.
    failure: str | None = None  # Why it loaded, but did not run.
    logits: torch.Tensor | None = None
    packed_values: int = 0
    packed_squares: float = 0.0
    dense_squares: float = 0.0  # Of a model in which nothing is packed.
    cache_scales: list[list[float]] | None = None


class Vllm:
    def __init__(self, requests, answers, scratch):
        self.requests = requests
        self.answers = answers
        self.logits_file = scratch / "logits.pt"

    @staticmethod
    def started(python):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen([python, "-m", "tests.servers.worker"], cwd=ROOT, **pipes)

    def serve(self, folder, tokens=TOKENS, drafter=False):
        request = {"folder": str(folder), "tokens": tokens, "logits_file": str(self.logits_file), "drafter": drafter}
        print(json.dumps(request), file=self.requests, flush=True)
        line = self.answers.readline()
        assert line, "vLLM's process has ended"
        served = Served(**json.loads(line))
        return served if served.refusal or served.failure else served._replace(logits=torch.load(self.logits_file))


@torch.no_grad()
def logits_of(model, tokens=TOKENS):
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]


def errors(found, wanted):
    """The relative error of each token's logits."""
    return (found - wanted).norm(dim=-1) / wanted.norm(dim=-1)


def assert_same_weights(served, model):
    assert served.refusal is None
    packed = [parameter for parameter in model.parameters() if is_packed(parameter)]
    assert served.packed_values == sum(q.numel() for q in packed) > 0
    squares = sum(float(q.dequantize(torch.float32).square().sum(dtype=torch.float64)) for q in packed)
    assert served.packed_squares == pytest.approx(squares, rel=1e-5)


def assert_served_alike(vllm, folder, tokens=TOKENS):
    """For exports with dense activations, every token agrees."""
    served = vllm.serve(folder, tokens)
    model = mx.load(folder, dtype=torch.float32)
    assert_same_weights(served, model)
    assert served.failure is None
    error = float(errors(served.logits, logits_of(model, tokens)).max())
    assert error < EXACT
    return error


def assert_rounded_alike(vllm, folder):
    """For quantized activations. One that falls on the other side of a tie changes the rest of its prompt."""
    model = mx.load(folder, dtype=torch.float32)
    worst = []
    for start in (5, 55, 105):
        tokens = list(range(start, start + 6))
        served = vllm.serve(folder, tokens)
        assert_same_weights(served, model)
        assert served.failure is None
        worst.append(float(errors(served.logits, logits_of(model, tokens)).max()))
    assert statistics.median(worst) < EXACT
