"""A size budget promotes the layers that need it most, and is never overspent."""

import pytest
import torch
from torch import nn

import mxtensor as mx
from tests.calibration.test_gptq import converted, error_of, tokens
from tests.support.models import tiny_model
from tests.support.numerics import is_packed


def bits_per_weight(model):
    packed = list(filter(is_packed, model.parameters()))
    return 8 * sum(q.qdata.nbytes + q.scale.nbytes for q in packed) / sum(q.numel() for q in packed)


def promoted(report):
    return {name for name, weight in report.converted.items() if weight.format == "mxfp8"}


class Branches(nn.Module):
    """Four layers alike, of which one counts far more."""

    def __init__(self, loud):
        super().__init__()
        self.loud, self.branches = loud, nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(4))

    def forward(self, x):
        return sum(branch(x) * (10 if index == self.loud else 1) for index, branch in enumerate(self.branches))


@pytest.mark.parametrize("method", ["rtn", "gptq"])
@pytest.mark.parametrize("loud", [1, 3])
def test_data_finds_the_layer_that_matters(loud, method):
    original, x = Branches(loud), torch.randn(256, 64)
    model, report = converted(original, "nvfp4", method=method, calibration=[x], bits_per_weight=5.5)
    assert promoted(report) == {f"branches.{loud}.weight"}
    assert error_of(model, original, x) < 0.5 * error_of(converted(original, "nvfp4")[0], original, x)


def test_a_language_models_quiet_block_is_left_narrow():
    model = tiny_model("llama")
    model.model.layers[0].mlp.down_proj.weight.data *= 1e-3
    report = mx.convert(model, "nvfp4", method="search", calibration=tokens(2), bits_per_weight=7.2)
    assert not any(".0.mlp." in name for name in promoted(report))
    assert sum(".1.mlp." in name for name in promoted(report)) == 3


def test_without_data_weights_that_round_well_stay_narrow():
    model = Branches(0)
    for index in (0, 1, 3):
        model.branches[index].weight.data = mx.quantize(model.branches[index].weight, "mxfp4").dequantize()
    assert promoted(mx.convert(model, "mxfp4", bits_per_weight=5.25)) == {"branches.2.weight"}


@pytest.mark.parametrize("budget", [4.6, 5, 6, 7.5, 9])
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_the_budget_is_used_and_kept_and_fused_layers_move_together(kind, budget):
    model, report = converted(tiny_model(kind), "nvfp4", "nvfp4", bits_per_weight=budget)
    assert min(budget, 8.25) - 1.6 < bits_per_weight(model) <= budget
    assert all(weight.activations == weight.format for weight in report.converted.values())
    for layer in ("layers.0.", "layers.1."):
        for group in (("q_proj", "k_proj", "v_proj"), ("gate_proj", ".up_proj"), ("experts",)):
            names = {name for name in report.converted if layer in name and any(part in name for part in group)}
            assert names <= promoted(report) or not names & promoted(report)
    assert bool(promoted(report)) == (budget > 4.6)


def test_measuring_leaves_gradients_alone():
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64))
    mx.convert(model, "mxfp4", calibration=[torch.randn(64, 64)], bits_per_weight=6.5)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("budget, message", [(4.4, "need 4.5 bits"), (float("nan"), "need 4.5"), ("5", "a number")])
def test_an_impossible_budget_changes_nothing(budget, message):
    model = Branches(0)
    with pytest.raises((ValueError, TypeError), match=message):
        mx.convert(model, "nvfp4", bits_per_weight=budget)
    assert not any(map(is_packed, model.parameters()))


def test_a_budget_needs_real_weights():
    with pytest.raises(ValueError, match="meta device"):
        mx.convert(Branches(0).to("meta"), "nvfp4", bits_per_weight=6)
