"""`smooth=True`: the model computes the same before it is rounded, and less is lost when it is."""

import copy

import pytest
import torch
from torch import nn

import mxtensor as mx
from mxtensor._quantization.calibration import smoothing
from tests.calibration.test_gptq import assert_same_weights, converted, error_of, tokens
from tests.support.architectures import inputs_for, listed, tiny
from tests.support.models import tiny_model


@torch.no_grad()
def uneven(model):
    """Gains that differ widely between channels, and no zeros that could hide a missed bias or `1 + weight`."""
    for parameter in model.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    for module in model.modules():
        if "Norm" in type(module).__name__ and getattr(module, "weight", None) is not None:
            module.weight[..., ::16] += 2
    return model


def smoothed_but_dense(model, batches, monkeypatch, **options):
    """A copy with the values that `convert` rounds, and its report."""
    twin = copy.deepcopy(model)
    smooth = smoothing.smooth

    def and_copy(block):
        smooth(block)
        for parameter in block.parameters:
            twin.get_parameter(parameter.name).copy_(parameter.tensor)

    monkeypatch.setattr(smoothing, "smooth", and_copy)
    return twin, converted(model, "mxfp4", method="rtn", calibration=batches, smooth=True, **options)[1]


def changed_names(twin, model):
    return {name for name, tensor in twin.named_parameters() if not torch.equal(tensor, model.get_parameter(name))}


def unsmoothed(report):
    return {name.removesuffix(".weight").split("*.", 1)[-1] for name, note in report.notes.items() if "smooth" in note}


@pytest.mark.parametrize(
    "kind, options, left",
    [
        ("llama", {}, set()),
        ("gpt2", {}, {"mlp.c_proj"}),
        *(("mixtral", {"experts_implementation": name}, set()) for name in ("eager", "grouped_mm", "batched_mm")),
        ("gpt_oss", {}, {"mlp.experts.down_proj"}),
    ],
)
def test_the_model_computes_the_same(kind, options, left, monkeypatch):
    model = uneven(tiny_model(kind, **options))
    twin, report = smoothed_but_dense(model, tokens(2), monkeypatch)
    assert unsmoothed(report) == left
    assert error_of(twin, model, torch.randint(128, (4, 32))) < 1e-4
    routers = {name for name, reason in report.skipped.items() if "router" in reason}
    smoothed = {name for name in report.converted if not any(layer in name for layer in left)}
    assert changed_names(twin, model) >= smoothed | routers


@pytest.mark.parametrize(
    "kind", ["gemma3_text", "phi3", "qwen3_next", "deepseek_v3", "gpt_neox", "cohere", "llama4_text"]
)
def test_offset_norms_fused_layers_and_shared_experts_are_folded_into(kind, monkeypatch):
    model = uneven(tiny("causal", kind))
    twin, report = smoothed_but_dense(model, tokens(2), monkeypatch)
    assert unsmoothed(report) == ({"mlp.dense_4h_to_h"} if kind == "gpt_neox" else set())
    assert any("input_layernorm" in name for name in changed_names(twin, model))
    assert error_of(twin, model, torch.randint(128, (4, 32))) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("task, kind", [each for each in listed() if each[0] in ("causal", "masked", "image")])
@torch.no_grad()
def test_no_architecture_computes_anything_else(task, kind, monkeypatch):
    model = uneven(tiny(task, kind))
    twin, _ = smoothed_but_dense(model, [inputs_for(model) for _ in range(2)], monkeypatch)
    inputs = inputs_for(model)
    found, wanted = (torch.manual_seed(0) and each(**inputs)[0] for each in (twin, model))
    assert (found - wanted).norm() < 1e-3 * wanted.norm()


def test_a_norm_whose_output_is_also_the_residual_is_left_alone(monkeypatch):
    model = uneven(tiny_model("bert"))
    twin, report = smoothed_but_dense(model, tokens(2), monkeypatch)
    assert not any("LayerNorm" in name for name in changed_names(twin, model))
    assert "intermediate.dense" in unsmoothed(report)
    assert error_of(twin, model, torch.randint(128, (4, 32))) < 1e-4


class Listed(nn.Module):
    """Experts as modules, of which only the first two are reached by inputs with a positive mean."""

    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(32)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32)) for _ in range(4))

    def forward(self, x):
        choices = 2 * (x.mean(1) < 0) + torch.arange(len(x)) % 2
        normed = self.norm(x)
        for index in choices.unique().tolist():
            x = x.index_add(0, (choices == index).nonzero()[:, 0], self.experts[index](normed[choices == index]))
        return x


def test_experts_that_no_token_reached_are_folded_into_too(monkeypatch):
    model = uneven(nn.Sequential(Listed(), Listed()))
    twin, _ = smoothed_but_dense(model, [torch.randn(64, 32) + 3], monkeypatch)
    assert {"0.norm.weight", "0.experts.3.0.weight", "0.experts.1.2.weight"} <= changed_names(twin, model)
    assert error_of(twin, model, torch.randn(64, 32)) < 1e-5


class Branching(nn.Module):
    """Its second layer reads the norm only for negative inputs, and only its first tokens are no padding."""

    def __init__(self, has_branch):
        super().__init__()
        self.norm = nn.RMSNorm(32)
        self.first = nn.Linear(32, 32)
        self.second = nn.Linear(32, 32)
        self.has_branch = has_branch

    def forward(self, x):
        normed = self.norm(x)
        if self.has_branch:
            return x + (self.first if x.mean() > 0 else self.second)(normed)
        return x + (self.first(normed) + self.second(x).tanh()) * (torch.arange(len(x)) < 4)[:, None]


@pytest.mark.parametrize("has_branch", [True, False])
def test_neither_a_branch_that_did_not_run_nor_padding_lets_a_false_fold_pass(has_branch, monkeypatch):
    model = uneven(nn.Sequential(Branching(has_branch), Branching(has_branch)))
    twin, _ = smoothed_but_dense(model, [torch.randn(64, 32) + 3], monkeypatch)
    assert error_of(twin, model, torch.randn(64, 32) - 3) < 1e-5


def test_a_model_that_has_no_chain_of_blocks_is_smoothed_whole(monkeypatch):
    model = uneven(tiny("masked", "albert"))
    twin, _ = smoothed_but_dense(model, tokens(1, 16), monkeypatch)
    assert any("value" in name for name in changed_names(twin, model))
    assert error_of(twin, model, tokens(1, 16)[0]) < 1e-4


def test_a_router_that_multiplies_a_wider_copy_is_folded_into(monkeypatch):
    model = uneven(tiny("causal", "deepseek_v3")).bfloat16()
    twin, report = smoothed_but_dense(model, tokens(1), monkeypatch)
    assert not unsmoothed(report)
    assert any(name.endswith("mlp.gate.weight") for name in changed_names(twin, model))


def test_a_reader_that_stays_dense_is_folded_into_and_one_that_is_packed_prevents_the_fold(monkeypatch):
    model = uneven(tiny_model("llama"))
    twin, _ = smoothed_but_dense(model, tokens(2), monkeypatch, exclude="*k_proj")
    assert "model.layers.0.self_attn.k_proj.weight" in changed_names(twin, model)
    assert error_of(twin, model, tokens(1)[0]) < 1e-4
    mx.convert(model, "mxfp8", include="*k_proj")
    gain = model.model.layers[0].input_layernorm.weight.clone()
    report = mx.convert(model, "mxfp8", calibration=tokens(2), smooth=True)
    assert unsmoothed(report) == {"self_attn.q_proj", "self_attn.v_proj"}
    assert torch.equal(model.model.layers[0].input_layernorm.weight, gain)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["gemma3_text", pytest.param("llama", marks=pytest.mark.slow)])
def test_sixteen_bit_models_change_only_by_their_rounding(kind, dtype, monkeypatch):
    exact = uneven(tiny("causal", kind)).to(dtype).float()
    model = copy.deepcopy(exact).to(dtype)
    twin, report = smoothed_but_dense(model, tokens(2), monkeypatch)
    ids = torch.randint(128, (4, 32))
    assert not unsmoothed(report)
    assert 0 < error_of(twin.float(), exact, ids) < error_of(model, exact, ids)


@pytest.mark.parametrize(
    "format, method", [("nvfp4", "search"), ("mxfp4", "rtn"), pytest.param("mxfp4", "gptq", marks=pytest.mark.slow)]
)
@torch.no_grad()
def test_outlying_channels_cost_little(format, method):
    model = tiny_model("llama")
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        for gain, readers in [
            (layer.input_layernorm.weight, (attention.q_proj, attention.k_proj, attention.v_proj)),
            (layer.post_attention_layernorm.weight, (mlp.gate_proj, mlp.up_proj)),
            (mlp.up_proj.weight, (mlp.down_proj,)),
        ]:
            gain[::16] *= 16
            for reader in readers:
                reader.weight[:, ::16] /= 16
    batches, ids = tokens(), torch.randint(16, (4, 64))
    data = {} if (format, method) == ("mxfp4", "rtn") else {"calibration": batches}
    plain, _ = converted(model, format, format, method=method, **data)
    smoothed, _ = converted(model, format, format, method=method, calibration=batches, smooth=True)
    assert error_of(smoothed, model, ids) < 0.6 * error_of(plain, model, ids)


def test_it_needs_data_and_changes_nothing_without():
    model = tiny_model("llama")
    original = copy.deepcopy(model)
    with pytest.raises(ValueError, match="needs calibration data"):
        mx.convert(model, "nvfp4", smooth=True)
    assert_same_weights(model, original)
