import copy

import pytest
import torch

import mxtensor as mx
from tests.support.models import dense_twin, tiny_model
from tests.support.numerics import assert_equal, assert_product, assert_same_bytes, is_packed, relative_error

peft = pytest.importorskip("peft")
from mxtensor.integrations.peft import merge_lora  # noqa: E402

IDS = torch.arange(24).view(2, 12)


def with_lora(model):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj"]))


def train(model):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.2)
    losses = []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(model(IDS, labels=IDS).loss)
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


@pytest.fixture
def base():
    model = tiny_model("qwen3_moe")
    mx.convert(model, "nvfp4")
    return model


def test_lora_trains_as_over_the_dense_twin_and_leaves_the_base_alone(base):
    before = {p: p.clone() for p in base.parameters() if is_packed(p)}
    expected, losses = train(with_lora(dense_twin(base))), train(with_lora(base))
    assert losses[-1] < losses[0] - 0.05
    assert_product(losses, expected)
    assert any(weight.dim() == 3 for weight in before)
    for weight, original in before.items():
        assert weight.grad is None
        assert_same_bytes(weight, original)


def test_merging_keeps_the_adapters_effect(base):
    untrained, model = base(IDS).logits, with_lora(base)
    train(model)
    expected = model(IDS).logits
    with pytest.raises(RuntimeError, match="merge_lora"):
        model.merge_and_unload()
    merged, lost = merge_lora(model)
    assert relative_error(untrained, expected) > 0.05
    assert_product(merged(IDS).logits, expected)
    assert len(lost) == 4 and max(lost.values()) == 0
    attention = merged.model.layers[0].self_attn
    assert type(attention.q_proj) is torch.nn.Linear and is_packed(attention.k_proj.weight)


def test_repacking_says_how_much_was_lost(base):
    model = with_lora(base)
    train(model)
    layer = base.model.layers[0].self_attn.q_proj
    update = layer.get_delta_weight("default").detach()
    wanted = layer.weight.dequantize() + update
    with pytest.warns(UserWarning, match=r"rounding error of \d+%"):
        merged, lost = merge_lora(model, repack=True)
    weight = merged.model.layers[0].self_attn.q_proj.weight
    assert is_packed(weight)
    assert lost["model.layers.0.self_attn.q_proj"] == pytest.approx(
        float((weight - wanted).norm() / update.norm()), 1e-3
    )


AWARE = mx.training.Recipe("nvfp4", quantization_aware=True)


@pytest.mark.parametrize("start", ["dense", "packed", "adapted"])
def test_an_adapter_over_quantization_aware_layers_warns_and_is_exported_as_trained(start):
    model = tiny_model("llama")
    if start == "packed":
        mx.convert(model, "nvfp4", method="rtn")
    if start == "adapted":
        model = with_lora(model)
    with pytest.warns(UserWarning, match="LoRA.*merge_lora"):
        mx.training.convert(model, AWARE, exclude="*lora_*" if start == "adapted" else None)
        model = model if start == "adapted" else with_lora(model)
    untrained = model(IDS).logits
    train(model)
    trained = model(IDS).logits
    assert relative_error(untrained, trained) > 0.05
    unmerged = copy.deepcopy(model)
    mx.training.pack(unmerged)
    assert_equal(unmerged(IDS).logits, trained)
    merged, _ = merge_lora(model)
    assert_product(merged(IDS).logits, trained)
    assert is_packed(merged.model.layers[0].self_attn.k_proj.weight)


@pytest.mark.filterwarnings("ignore:.*LoRA")
def test_merging_an_adapter_that_trained_beside_rounded_inputs_warns():
    model = tiny_model("llama")
    mx.training.convert(model, mx.training.Recipe("mxfp4", quantization_aware=True, activations="mxfp4"))
    with pytest.warns(UserWarning, match="no merged layer repeats"):
        merge_lora(with_lora(model))


@pytest.mark.filterwarnings("error:.*adapter")
def test_an_adapter_for_quantization_aware_experts_merges_before_the_rounding(base):
    config = peft.LoraConfig(r=4, target_modules=[], target_parameters=["experts.down_proj", "experts.gate_up_proj"])
    model = tiny_model("qwen3_moe")
    mx.training.convert(model, AWARE)
    untrained, model = model(IDS).logits, peft.get_peft_model(model, copy.deepcopy(config))
    train(model)
    trained = model(IDS).logits
    assert relative_error(untrained, trained) > 0.01
    with pytest.raises(ValueError, match="merge_and_unload first"):
        mx.training.pack(model)
    merged, _ = merge_lora(model)
    assert_product(merged(IDS).logits, trained)
    assert is_packed(merged.model.layers[0].mlp.experts.down_proj)

    mx.training.convert(base, AWARE)
    with pytest.raises(RuntimeError, match="pack before adding"):
        peft.get_peft_model(base, config)(IDS)


def test_a_packed_base_stays_frozen_under_its_adapter_and_dora_is_warned_of(base):
    report = mx.training.convert(with_lora(base), AWARE)
    assert sum("an adapter trains over it" in reason for reason in report.skipped.values()) == 4
    layers = torch.nn.Sequential(torch.nn.Linear(32, 32))
    mx.training.convert(layers, AWARE)
    with pytest.warns(UserWarning, match="trains beside"):
        model = peft.get_peft_model(layers, peft.LoraConfig(target_modules=["0"], use_dora=True))
    with pytest.warns(UserWarning, match="DoRA"):
        mx.training.pack(model)
