import pytest
import torch

import mxtensor as mx
from tests.support.models import dense_twin, tiny_model
from tests.support.numerics import assert_product, assert_same_bytes, is_packed, relative_error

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
