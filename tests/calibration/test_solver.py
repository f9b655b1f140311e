"""The GPTQ solver, against a plain transcription of the algorithm and against its own promises."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mxtensor as mx
from mxtensor._quantization.calibration import solver
from mxtensor._quantization.calibration.statistics import Statistics, token_emphasis
from mxtensor._tensor import from_parts
from tests.support.numerics import FORMATS, assert_equal, exact, relative_error


def correlated(tokens, width):
    return torch.randn(tokens, width) @ (torch.randn(width, width) * torch.rand(width, 1) ** 4)


def hessian_of(inputs):
    hessian = inputs.T @ inputs
    return hessian + 0.05 * hessian.diagonal().mean() * torch.eye(len(hessian))


def solved(weight, hessian, format, drift=None):
    plain = mx.quantize(weight, format, scale_rule="search")
    scale = None if plain.global_scale is None else plain.global_scale.expand(1, 1, len(weight))
    grid = solver.Grid(plain.format, scale, weight.dtype)
    data, codes = solver.solve(weight[None], hessian[None].clone(), None if drift is None else drift[None], grid)
    return from_parts(data[0], codes[0], plain.global_scale, plain.format, length=weight.shape[1])


def cost(rounded, weight, hessian):
    error = exact(rounded) - weight
    return float((error @ hessian.double() * error).sum())


def textbook_gptq(weight, hessian, steps, order, element):
    """Frantar and others' update through the inverse Hessian, one column at a time, under given scales."""
    grid = torch.tensor([v for v in element.values if abs(v) <= element.max], dtype=torch.float64)
    weight, inverse = weight.double(), hessian.double().inverse()
    for column in order.tolist():
        choices = steps[:, column, None] * grid
        rounded = choices.gather(1, (choices - weight[:, column, None]).abs().argmin(1, True))
        weight = weight - (weight[:, column, None] - rounded) * inverse[column] / inverse[column, column]
        inverse = inverse - inverse[:, column, None] * inverse[column] / inverse[column, column]
    return weight


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp6_e2m3"])
def test_its_first_pass_is_textbook_gptq_under_the_scales_it_chose(format, monkeypatch):
    monkeypatch.setattr(solver, "_descend", lambda *arguments: None)
    weight, hessian = torch.randn(24, 96), hessian_of(correlated(400, 96))
    q = solved(weight, hessian, format)
    steps = q.scale.float().double().repeat_interleave(q.format.block, 1) * (q.global_scale or 1)
    strength, block = hessian.diagonal(), q.format.block
    by_block = strength.view(-1, block).sum(1).repeat_interleave(block)
    order = torch.tensor(sorted(range(96), key=lambda column: (-by_block[column], -strength[column])))
    torch.testing.assert_close(
        exact(q), textbook_gptq(weight, hessian, steps, order, q.format.element), rtol=0, atol=1e-5
    )


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_choosing_scales_and_the_second_pass_each_lower_the_cost(format, monkeypatch):
    weight, hessian = torch.randn(1024, 128), hessian_of(correlated(400, 128))
    costs = [cost(solved(weight, hessian, format), weight, hessian)]
    monkeypatch.setattr(solver, "_descend", lambda *arguments: None)
    costs.append(cost(solved(weight, hessian, format), weight, hessian))
    monkeypatch.setattr(solver, "search_offsets", lambda format: range(1))
    costs.append(cost(solved(weight, hessian, format), weight, hessian))
    assert costs[0] < costs[1] < costs[2]


@settings(max_examples=25)
@given(
    format=st.sampled_from(FORMATS), width=st.integers(40, 100), seed=st.integers(0, 2**31), size=st.integers(-30, 30)
)
def test_it_beats_search_for_any_format_width_and_size(format, width, seed, size):
    torch.manual_seed(seed)
    weight, hessian = torch.randn(32, width) * 2.0**size, hessian_of(correlated(200, width))
    searched = mx.quantize(weight, format, scale_rule="search")
    assert cost(solved(weight, hessian, format), weight, hessian) < 0.8 * cost(searched, weight, hessian)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_without_correlations_it_is_search(format):
    weight = torch.randn(32, 128)
    searched = mx.quantize(weight, format, scale_rule="search")
    rounded = solved(weight, torch.eye(128), format)
    assert relative_error(exact(rounded), weight) == pytest.approx(relative_error(exact(searched), weight), rel=1e-4)


def test_one_token_that_drifts_far_does_not_pull_the_weights_with_it():
    weight, inputs = torch.randn(16, 64), torch.randn(2000, 64)
    original = inputs.clone()
    original[0] = 100 * torch.randn(64)
    statistics = Statistics(1, 64, inputs.device)
    statistics.add(0, inputs, token_emphasis(torch.ones(1, 2000)), original)
    rounded = solved(weight, statistics.hessians([0])[0], "mxint8", statistics.drift[0])
    assert relative_error(rounded, weight.double()) < 0.05


def test_drift_moves_the_target_to_the_least_squares_fit():
    weight, original = torch.randn(16, 64), torch.randn(2000, 64)
    inputs = original @ (torch.eye(64) + 0.03 * torch.randn(64, 64))
    fitted = torch.linalg.lstsq(inputs, original @ weight.T).solution.T
    rounded = exact(solved(weight, inputs.T @ inputs, "mxint8", (original - inputs).T @ inputs))
    assert relative_error(rounded, fitted) < 0.02 < 0.2 < relative_error(weight, fitted)


@pytest.mark.parametrize("hessian", [torch.zeros(64, 64), torch.ones(64, 64), -torch.eye(64)], ids=["0", "1", "-I"])
def test_a_singular_hessian_is_damped(hessian):
    weight = torch.randn(8, 64)
    assert relative_error(exact(solved(weight, hessian, "nvfp4")), weight) < 0.2


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_zero_and_huge_weights_stay_finite(format):
    weight, hessian = (torch.rand(8, 64) * 65504).half(), hessian_of(correlated(200, 64))
    weight[0] = 0
    decoded = solved(weight, hessian, format).dequantize(torch.float16)
    assert decoded.isfinite().all() and (decoded[0] == 0).all()


def test_statistics_are_those_of_unit_tokens_however_they_arrive():
    rows, statistics = correlated(500, 300), Statistics(2, 300, torch.device("cpu"))
    spoiled = torch.tensor([[0.0], [torch.nan], [torch.inf]]).expand(3, 300)
    statistics.add(1, torch.cat([rows[:100] * 1000, spoiled]))
    statistics.add(1, rows[100:])
    unit, apart = torch.nn.functional.normalize(rows), ~torch.eye(300, dtype=torch.bool)
    assert relative_error(statistics.hessians([1])[0][apart], (unit.T @ unit)[apart]) < 1e-5
    assert statistics.tokens == [0, 500] and statistics.starved() == [0]


def test_first_tokens_count_more_and_padding_not_at_all():
    mask = torch.tensor([[0, 1, 1], [1, 1, 0]]).bool()
    assert_equal(token_emphasis(mask), torch.tensor([0.0, 32, 1, 32, 1, 0]))
