"""Quantization-aware training from a packed model, and `pack`."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import mxtensor as mx
from mxtensor._formats import FORMATS
from mxtensor.training import Recipe, convert, pack, undo
from tests.support.models import tiny_model
from tests.support.numerics import assert_equal, assert_product, assert_same_bytes, is_packed, relative_error, varied

AWARE = Recipe(quantization_aware=True)
TOKENS = torch.randint(128, (2, 24), generator=torch.Generator().manual_seed(0))
slow = pytest.mark.slow


class Gated(nn.Module):
    def __init__(self, width=72):
        super().__init__()
        self.gate_proj = nn.Linear(width, 136)
        self.up_proj = nn.Linear(width, 136, bias=False)
        self.down_proj = nn.Linear(136, width)
        self.up_proj.weight.data *= 3

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


def packed_weights(model):
    return {name: weight for name, weight in model.named_parameters() if is_packed(weight)}


def train(model, loss, rate=0.02):
    optimizer = torch.optim.Adam(model.parameters(), rate)
    loss().backward()
    optimizer.step()
    optimizer.zero_grad()


def assert_no_trace(model):
    for module in model.modules():
        assert "forward" not in vars(module)
    assert not [name for name, _ in model.named_buffers() if "mxtensor" in name]


@pytest.mark.parametrize("format", FORMATS)
def test_training_starts_at_the_calibrated_model_and_packs_where_it_ends(format):
    model, x = Gated(), varied(3, 20, 72)
    names = list(model.state_dict())
    mx.convert(model, format, format, calibration=[x / 3])  # So that static scales clip.
    before, start = packed_weights(model), model(x)
    report = convert(model, AWARE)
    assert report.from_packed == dict.fromkeys(before, f"{format} x {format}") and "as they were" in repr(report)
    assert list(model.state_dict()) == names
    assert all(type(each) is nn.Parameter and each.requires_grad for each in model.parameters())
    assert_equal(model(x), start)

    untrained = copy.deepcopy(model)
    pack(untrained)
    for name, weight in packed_weights(untrained).items():
        assert_same_bytes(weight, before[name])

    train(model, lambda: model(x).square().mean())
    trained = model(x)
    assert set(pack(model).converted) == set(before)
    assert_equal(model(x), trained)
    assert all(relative_error(weight, before[name]) > 0.01 for name, weight in packed_weights(model).items())
    assert_no_trace(model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "mxint8", "fp8", "fp8_block"])
def test_narrow_masters_and_casts_lose_no_code_or_scale(format, dtype):
    layer = nn.Linear(160, 8, bias=False, dtype=dtype)
    layer.weight.data[:4] *= 1e-4  # Among float16's subnormals.
    layer.weight.data[4] = 0
    mx.convert(layer, format)
    before = layer.weight.dequantize(torch.float32)
    convert(layer, AWARE)
    assert layer.weight.dtype in ((dtype, torch.float32) if dtype == torch.float16 else (dtype,))
    pack(layer.to(layer.weight.dtype).float())
    assert_equal(layer.weight.dequantize(), before)


def test_gradients_pass_straight_through_to_the_master():
    layer, x, grad = nn.Linear(72, 8), varied(5, 72).requires_grad_(), varied(5, 8)
    mx.convert(layer, "nvfp4", "nvfp4")
    rounded = layer.weight.dequantize()
    convert(layer, AWARE)
    layer.weight.data *= 1.01
    layer(x).backward(grad)
    assert_product(x.grad, grad @ rounded)
    assert_product(layer.weight.grad, grad.T @ x.detach())


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_a_block_keeps_its_scale_until_it_outgrows_it(format):
    layer = nn.Linear(32, 4, bias=False)
    layer.weight.data[2] = 0
    layer.weight.data[3] *= 16
    mx.convert(layer, format)
    before = layer.weight.scale.float()
    convert(layer, AWARE)
    layer.weight.data[0] /= 4
    layer.weight.data[1] *= 8
    layer.weight.data[2] = 0.1
    master = layer.weight.detach().clone()
    pack(layer)
    assert (layer.weight.scale.float() > before).all(1).tolist() == [False, True, True, False]
    assert_equal(layer.weight.scale.float()[0], before[0])
    assert relative_error(layer.weight.dequantize()[1:3], master[1:3]) < 0.1


@pytest.mark.parametrize(
    ("kind", "way", "start"),
    [
        ("llama", None, "gptq"),
        ("qwen3_moe", "grouped_mm", "loaded"),
        ("qwen3_moe", "grouped_mm", "dense"),
        *(pytest.param("gpt2", None, start, marks=slow) for start in ("gptq", "dense")),
        *(
            pytest.param(kind, way, start, marks=slow)
            for kind in ("mixtral", "gpt_oss")
            for way in ("eager", "grouped_mm", "batched_mm")
            for start in ("gptq", "dense")
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.*(layout|vLLM)")
def test_a_transformer_is_served_as_it_was_trained(kind, way, start, tmp_path):
    options = {"experts_implementation": way} if way else {}
    model = tiny_model(kind, **options)
    if start == "dense":
        convert(model, Recipe("nvfp4", quantization_aware=True, activations="nvfp4"))
    else:
        formats = {"*.0.*attn*": "mxfp8", "*": "nvfp4"}
        method = "gptq" if start == "gptq" else "rtn"
        exclude = None if kind == "gpt2" else "*.1.self_attn.o_proj"
        mx.convert(model, formats, formats, exclude=exclude, method=method, calibration=[TOKENS], head="mxint8")
        if start == "loaded":
            mx.save(model, tmp_path / "start")
            model = mx.load(tmp_path / "start")
        served, names = model(TOKENS).logits, set(packed_weights(model))
        assert set(convert(model, Recipe("nvfp4", quantization_aware=True)).converted) == names
        assert_equal(model(TOKENS).logits, served)
    first = model(TOKENS, labels=TOKENS).loss
    model(TOKENS, labels=TOKENS).loss.backward()
    assert all(each.grad is not None and each.grad.any() for each in model.parameters() if each.dim() > 1)
    train(model, lambda: model(TOKENS, labels=TOKENS).loss)
    trained = model(TOKENS, labels=TOKENS)
    assert trained.loss < first
    report = pack(model)
    assert set(report.converted) == set(packed_weights(model))
    assert_equal(model(TOKENS).logits, trained.logits)
    if kind != "gpt2":
        assert report.fused
        attention = model.model.layers[1].self_attn
        assert len({float(getattr(attention, f"{each}_proj").weight.global_scale) for each in "qkv"}) == 1
    mx.save(model, tmp_path / "end")
    loaded = mx.load(tmp_path / "end")
    if way:
        loaded.set_experts_implementation(way)
    assert_equal(loaded(TOKENS).logits, trained.logits)


@pytest.mark.parametrize("format", FORMATS)
def test_packing_after_training_from_a_dense_model(format):
    model, x = Gated(), varied(9, 72)
    convert(model, Recipe(format, quantization_aware=True, activations=format))
    convert(model, Recipe("nvfp4", quantization_aware=True, scale_rule="even"), include="down_proj")
    train(model, lambda: model(x).square().mean())
    trained = model(x)
    report = pack(torch.compile(model, backend="eager"))
    assert [each.recipe for each in report.converted.values()] == [f"{format} x {format}"] * 2 + ["nvfp4"]
    assert report.bytes_after < report.bytes_before / 2
    assert_equal(model(x), trained)
    assert_no_trace(model)


@pytest.mark.filterwarnings("ignore:.*(layout|vLLM)")
def test_a_head_that_trained_rounded_parts_from_its_embedding(tmp_path):
    model = tiny_model("llama")
    convert(model, Recipe("mxfp4", quantization_aware=True), include="lm_head")
    trained = model(TOKENS).logits
    assert list(pack(model).converted) == ["lm_head.weight"]
    mx.save(model, tmp_path / "out")
    model.tie_weights()
    for served in (model, mx.load(tmp_path / "out")):
        assert_equal(served(TOKENS).logits, trained)


def test_weights_that_are_read_from_above_are_rounded_there():
    class Reaching(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(32, 2)
            self.layers = nn.ModuleList([nn.Linear(32, 32)])
            self.experts = nn.ParameterList([varied(2, 32, 32)])

        def forward(self, x):
            x = F.linear(self.attention(x, x, x)[0], self.layers[0].weight)
            return torch.einsum("ti,eoi->eto", x, self.experts[0])

    model, x = Reaching(), varied(6, 32)
    assert len(mx.convert(model, "mxfp4", include=["*", "experts.0"]).converted) == 4
    assert len(convert(model, AWARE).converted) == 4
    train(model, lambda: model(x).square().mean())
    trained = model(x)
    pack(model)
    assert_equal(model(x), trained)
    assert_no_trace(model)


def test_what_a_call_takes():
    model, x = Gated(), varied(4, 72)
    mx.convert(model, "nvfp4", exclude="down_proj")
    assert len(convert(copy.deepcopy(model), "mxfp8").skipped) == 2
    start = model(x)
    report = convert(model, AWARE, exclude="up_proj")
    assert list(report.converted) == ["gate_proj.weight"] and "dense" in report.skipped["down_proj.weight"]
    assert is_packed(model.up_proj.weight)
    assert list(convert(model, AWARE).converted) == ["gate_proj.weight", "up_proj.weight"]
    assert_equal(model(x), start)
    assert list(convert(model, Recipe("mxfp4", quantization_aware=True), include="down_proj").converted)
    trained = model(x)
    assert [each.format for each in pack(model).converted.values()] == ["nvfp4", "nvfp4", "mxfp4"]
    assert_equal(model(x), trained)


def test_a_recipe_gives_activations_to_a_model_that_has_none():
    model, x = Gated(), varied(4, 72)
    expected = copy.deepcopy(model)
    mx.convert(expected, "nvfp4", "mxfp8")
    mx.convert(model, "nvfp4")
    convert(model, Recipe("nvfp4", quantization_aware=True, activations="mxfp8"))
    assert_equal(model(x), expected(x))


@pytest.fixture
def thawed():
    model = Gated()
    mx.convert(model, "nvfp4", "nvfp4", method="search", calibration=[varied(40, 72)])
    convert(model, AWARE)
    for weight in model.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    return model


def step_of(model, run, x):
    out = run(x)
    return out, *torch.autograd.grad(out.square().sum(), list(model.parameters()))


def test_other_recipes_and_undo_drop_the_scales(thawed):
    x, plain = varied(4, 72), Gated()
    plain.load_state_dict(thawed.state_dict())
    undone = copy.deepcopy(thawed)
    assert len(undo(undone)) == 3
    assert_equal(undone(x), plain(x))
    assert_no_trace(undone)
    for model in (thawed, plain):
        convert(model, "mxfp8")
    assert_equal(thawed(x), plain(x))


def test_copies_pickles_and_checkpointing(thawed):
    x = varied(4, 72)
    expected = step_of(thawed, thawed, x)
    twins = copy.deepcopy(thawed), pickle.loads(pickle.dumps(thawed))
    steps = [step_of(twin, twin, x) for twin in twins]
    steps.append(step_of(thawed, lambda x: checkpoint(thawed, x, use_reentrant=False), x))
    for found in steps:
        for ours, theirs in zip(found, expected, strict=True):
            assert_equal(ours, theirs)


def test_autocast_and_a_failed_call(thawed):
    x = varied(4, 72)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        thawed(x[:, :8])
    with torch.autocast("cpu"):
        trained, *gradients = step_of(thawed, thawed, x)
        with torch.no_grad():  # For a gradient, autocast narrows the biases too.
            evaluated = thawed(x)
        pack(thawed)
        assert_equal(thawed(x), evaluated)
    assert relative_error(trained, evaluated) < 0.02
    assert trained.dtype == torch.bfloat16 and all(each.dtype == torch.float32 for each in gradients)


@slow
@pytest.mark.parametrize(("checkpointed", "backend"), [(False, "aot_eager"), (True, "aot_eager"), (False, "inductor")])
def test_compiled_equals_eager(thawed, checkpointed, backend):
    x = varied(4, 72)
    torch.compiler.reset()
    run = (lambda x: checkpoint(thawed, x, use_reentrant=False)) if checkpointed else thawed
    compiled = torch.compile(run, fullgraph=True, backend=backend)
    for ours, theirs in zip(step_of(thawed, compiled, x), step_of(thawed, thawed, x), strict=True):
        assert_product(ours, theirs)
    assert not packed_weights(thawed)


@slow
def test_trainer_takes_a_model_from_from_pretrained(tmp_path):
    transformers = pytest.importorskip("transformers")
    model = tiny_model("llama")
    mx.convert(model, "nvfp4")
    model.save_pretrained(tmp_path / "start")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "start")
    first = model(TOKENS, labels=TOKENS).loss
    convert(model, AWARE)
    options = {"max_steps": 2, "learning_rate": 0.02, "gradient_checkpointing": True, "use_cpu": True}
    examples = [{"input_ids": row, "labels": row} for row in TOKENS]
    arguments = transformers.TrainingArguments(str(tmp_path / "run"), **options)
    transformers.Trainer(model, arguments, train_dataset=examples).train()
    trained = model.eval()(TOKENS, labels=TOKENS)
    assert trained.loss < first
    pack(model)
    model.save_pretrained(tmp_path / "end")
    assert_equal(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "end")(TOKENS).logits, trained.logits)


def test_what_cannot_be_trained_or_packed_is_explained(thawed):
    spoiled = nn.Linear(32, 4)
    spoiled.weight = nn.Parameter(mx.quantize(torch.full((4, 32), torch.nan), "mxfp4"), False)
    assert "NaN" in convert(spoiled, AWARE).skipped["weight"]
    with pytest.raises(TypeError, match="takes an nn"):
        pack(thawed.up_proj.weight)
    model = Gated()
    convert(model, "mxfp8")
    with pytest.raises(ValueError, match="quantization_aware=True"):
        pack(model)
    convert(model, AWARE, include="down_proj")
    with pytest.warns(UserWarning, match=r"2 weights stay dense.*not quantization-aware"):
        pack(model)
    thawed.down_proj.weight.data[0, 0] = torch.inf
    assert not thawed(varied(2, 72))[:, 0].isfinite().any()
    with pytest.raises(ValueError, match=r"down_proj\.weight holds NaN or infinity"):
        pack(thawed)
    assert not packed_weights(thawed)
