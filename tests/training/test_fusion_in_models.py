"""Fused modules inside other code: parents that read their weights, custom Functions, adapters and whole models."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mxtensor as mx
from benchmarks import training_model
from mxtensor.training import Recipe, convert
from tests.support.models import tiny_model
from tests.support.numerics import relative_error
from tests.support.spies import OperatorCalls
from tests.training.support import counted_products, leaf
from tests.training.test_fusion import RECAST, Mlp, assert_close, run, unfused

pytestmark = pytest.mark.filterwarnings("error:.*trains unquantized")


class Recomputed(torch.autograd.Function):
    """As a reversible layer, it keeps its input alone, and runs its module again."""

    @staticmethod
    def forward(ctx, module, x, *parameters):
        ctx.module = module
        ctx.save_for_backward(x)
        return module(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.module(x), (x, *ctx.module.parameters()), grad)


class Parent(nn.Module):
    def __init__(self, recomputes):
        super().__init__()
        self.mlp = Mlp()
        self.recomputes = recomputes

    def forward(self, x):
        out = Recomputed.apply(self.mlp, x, *self.mlp.parameters()) if self.recomputes else self.mlp(x)
        return out + F.linear(x, self.mlp.a.weight)[:, :24]


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_parent_may_read_a_weight_and_call_it_from_a_function(recomputes):
    model, x = Parent(recomputes), leaf(50, 40)
    convert(model, strict=True)
    (actual, calls), (expected, _) = run(model, x), run(unfused(model), x)
    assert calls["gated_cast"] and calls["product"] == 12 + 3 * recomputes
    assert_close(actual, expected)


def test_a_model_built_on_the_meta_device_is_fused_until_it_is_packed():
    with torch.device("meta"):
        model = Mlp()
        convert(model)
    model.to_empty(device="cpu").load_state_dict(Mlp().state_dict())
    x = leaf(50, 40)
    (out, *_), calls = run(model, x)
    assert calls["gated_cast"]
    mx.convert(model, "mxint8")
    with OperatorCalls() as packed_calls:
        assert relative_error(out, model(x) * torch.arange(out.numel()).sin().view(out.shape)) < 0.1
    assert not packed_calls.counts["gated_cast"]


def gradients(model, tokens, function=None):
    model.zero_grad()
    (model if function is None else function)(tokens, labels=tokens, use_cache=False).loss.backward()
    return [each.grad for each in model.parameters() if each.requires_grad]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["checkpoint", "reentrant checkpoint", "compiled"])
def test_a_whole_model_gives_the_same_gradients(way):
    model, tokens = tiny_model("qwen3_moe").train(), torch.randint(128, (2, 20))
    convert(model, RECAST, strict=True)
    with counted_products() as usual:
        expected = gradients(model, tokens)
    function = torch.compile(model, fullgraph=True, backend="aot_eager") if way == "compiled" else None
    if function is None:
        model.gradient_checkpointing_enable({"use_reentrant": way != "checkpoint"})
    gradients(model, tokens, function)
    with counted_products() as products:
        assert_close(gradients(model, tokens, function), expected, 1e-5)
    assert len(products) == len(usual) * (4 if function is None else 3) // 3


@pytest.mark.slow
@pytest.mark.parametrize("converts_first", [False, True])
def test_adapters_inside_an_mlp_take_part(converts_first):
    peft = pytest.importorskip("peft")
    model, tokens = tiny_model("llama").train(), torch.randint(128, (2, 20))
    if converts_first:
        convert(model)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False))
    convert(model)
    actual = gradients(model, tokens)
    assert all(each.any() for each in actual)
    assert all(map(torch.equal, actual, gradients(unfused(copy.deepcopy(model)), tokens)))


@pytest.mark.slow
def test_a_transformers_mixture_learns_as_in_float32():
    # Each token is a fixed function of the last, or else one of eight others.
    steps = torch.randint(1, 9, (20000,)) * (torch.rand(20000) < 0.3)
    text = torch.randperm(256)[(steps + 37).cumsum(0) % 256]
    plain, ours = (
        training_model.final_loss(training_model.small_model(128, recipe), text, text, 60)
        for recipe in (None, Recipe())
    )
    assert plain < 2.5 and ours != plain and ours == pytest.approx(plain, rel=0.02)
