"""`mxtensor.training.convert` on torch's layers, on a user's own, and on transformers' models."""

import copy
import importlib
import io
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import mxtensor as mx
from mxtensor.training import Recipe, convert, undo
from tests.support.models import tiny_model
from tests.support.numerics import assert_equal, relative_error, varied
from tests.support.spies import OperatorCalls
from tests.training.support import assert_steps_agree, ends_of, expected_step, leaf, step

pytestmark = pytest.mark.filterwarnings("error:.*trains unquantized")


class Mine(nn.Module):
    """Nothing in its names says that it holds experts."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(varied(3, 32, 64) / 8)
        self.before, self.router = nn.Linear(64, 64), nn.Linear(64, 3)

    def forward(self, x, offs):
        out = F.grouped_mm(self.before(x), self.w.to(x.dtype).transpose(-2, -1), offs=offs)
        return out * self.router(x).sigmoid()[:, :1]

    def by_hand(self, x, offs, recipe="mxfp8"):
        hidden = mx.training.linear(x, self.before.weight, self.before.bias, recipe)
        return mx.training.grouped_mm(hidden, self.w.mT, offs, recipe) * self.router(x).sigmoid()[:, :1]


class Spelled(nn.Module):
    def __init__(self, spelling):
        super().__init__()
        self.experts, self.spelling = nn.Parameter(varied(1, 40, 40)), spelling

    def forward(self, x):
        return self.spelling(x, self.experts)


def model_step(model, function, *arguments):
    torch.manual_seed(1)
    return step(lambda *parameters: function(*arguments), list(model.parameters()))


ALL = ends_of([48])
SPELLINGS = {
    "@": lambda x, w: x @ w[0],
    "matmul": lambda x, w: torch.matmul(input=x, other=w.squeeze(0)),
    "mm": lambda x, w: x.mm(mat2=w.unbind()[0]),
    "left": lambda x, w: (w[0].T @ x.T).T,
    "linear": lambda x, w: F.linear(x, weight=w[0].t().contiguous()),
    "addmm": lambda x, w: torch.addmm(torch.zeros(40), x, w[0]),
    "scaled addmm": lambda x, w: torch.addmm(x, x, w[0], beta=2, alpha=0.5) * 2 - 4 * x,
    "bmm": lambda x, w: torch.bmm(x[None], w)[0],
    "left bmm": lambda x, w: torch.bmm(w[torch.tensor([0])].mT, x.T[None])[0].T,
    "baddbmm": lambda x, w: torch.baddbmm(torch.zeros(1, 1, 40), x[None], w)[0],
    "grouped_mm": lambda x, w: F.grouped_mm(x, w, offs=ALL),
    "_grouped_mm": lambda x, w: torch._grouped_mm(x, w, ALL),
    "left grouped_mm": lambda x, w: F.grouped_mm(w.mT, x.T, offs=ALL).T,
    "grouped_mm without offsets": lambda x, w: F.grouped_mm(x[None], w)[0],
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_of_a_product_with_a_square_weight(spelling):
    module, x, grad = Spelled(SPELLINGS[spelling]), leaf(48, 40), varied(48, 40)
    assert convert(module).converted == {"experts": (1, 40, 40)}
    out, grad_x, grad_weight = expected_step(x, module.experts[0], grad)
    assert_steps_agree(step(lambda x, _: module(x), [x, module.experts], grad), [out, grad_x, grad_weight[None]])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_weight_that_meets_no_known_product_is_warned_of(compiled):
    module = Spelled(lambda x, w: x @ w[0].tanh())
    convert(module)
    with pytest.warns(UserWarning, match="Spelled.experts .* trains unquantized"):
        (torch.compile(module, fullgraph=True, backend="eager") if compiled else module)(varied(4, 40))


def test_products_between_activations_stay_as_they_are():
    module, x = Spelled(lambda x, w: (x @ x.T, x @ w[0])), varied(8, 40)
    convert(module)
    assert_equal(module(x)[0], x @ x.T)


@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4"])
def test_a_users_module_converts_and_comes_back(recipe):
    model, arguments = Mine(), (varied(50, 64), ends_of([20, 0, 30]))
    parameters, plain = list(model.parameters()), model_step(model, model, *arguments)
    report = convert(model, recipe)
    assert list(report.converted) == ["w", "before.weight"] and "router" in report.skipped["router.weight"]
    assert "3x32x64" in str(report) and f"2 weights train with Recipe('{recipe}'), 1 skipped" in str(report)
    converted = model_step(model, model, *arguments)
    assert all(map(torch.equal, converted, model_step(model, model.by_hand, *arguments, recipe)))
    assert relative_error(converted[0], plain[0]) > 0.01
    assert all(ours is theirs for ours, theirs in zip(model.parameters(), parameters, strict=True))
    assert undo(model) == ["w", "before.weight"] and undo(model) == []
    assert all(map(torch.equal, model_step(model, model, *arguments), plain))


def test_state_and_copies_stay_ordinary():
    model, arguments = Mine(), (varied(50, 64), ends_of([20, 0, 30]))
    convert(model)
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    state = torch.load(file, weights_only=True)
    assert {type(tensor) for tensor in state.values()} == {torch.Tensor} and type(model.before) is nn.Linear
    Mine().load_state_dict(state)
    expected, copies = model(*arguments), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for parameter in model.parameters():
        parameter.data.zero_()
    for twin in copies:
        assert_equal(twin(*arguments), expected)


def test_converting_again_changes_only_the_chosen_layers_and_keeps_a_foreign_forward():
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)), varied(4, 32)
    model[1].forward = foreign = lambda x: F.linear(x, model[1].weight) * 2
    convert(model, "nvfp4")
    convert(model, "mxfp8", include="1")
    hidden = mx.training.linear(x, model[0].weight, model[0].bias, "nvfp4")
    assert_equal(model(x), mx.training.linear(hidden, model[1].weight) * 2)
    undo(model)
    assert model[1].forward is foreign and "forward" not in vars(model[0])


def test_undo_reaches_a_forward_that_was_wrapped_after_conversion():
    layer, x = nn.Linear(32, 32), varied(4, 32)
    plain = layer(x)
    convert(layer)
    converted, inner = layer(x), layer.forward
    layer.forward = lambda x: inner(x) * 2
    assert undo(layer) == ["weight"]
    assert_equal(layer(x), plain * 2)
    convert(layer)
    assert_equal(layer(x), converted * 2)


def test_a_compiled_model_follows_conversion_and_undo():
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)), varied(4, 32)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: model(x), fullgraph=True, backend="eager")
    for change in (undo, convert, lambda model: convert(model, "nvfp4"), undo):
        change(model)
        assert_equal(compiled(x), model(x))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["mxfp8", Recipe("nvfp4", quantization_aware=True)], ids=str)
def test_a_whole_transformer_compiles(recipe):
    model, tokens = tiny_model("qwen3_moe", experts_implementation="grouped_mm"), torch.randint(128, (2, 9))
    convert(model, recipe)
    torch.compiler.reset()
    runs = model, torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_steps_agree(*(model_step(model, lambda run=run: run(tokens, use_cache=False).logits) for run in runs))


def test_activation_checkpointing_compiles():
    model, arguments = Mine(), (varied(50, 64), ends_of([20, 0, 30]))
    convert(model)
    torch.compiler.reset()
    run = torch.compile(
        lambda *each: checkpoint(model, *each, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    assert_steps_agree(model_step(model, run, *arguments), model_step(model, model, *arguments))


def test_a_graph_break_inside_a_converted_forward_loses_no_product():
    def spelling(x, experts):
        weight = experts.mT
        torch._dynamo.graph_break()
        return F.grouped_mm(x, weight.contiguous(), offs=ALL)

    module, x = Spelled(spelling), varied(48, 40)
    convert(module)
    torch.compiler.reset()
    assert_equal(torch.compile(module, backend="eager")(x), mx.training.grouped_mm(x, module.experts.mT, ALL))


def test_fine_tuning_can_follow_the_rtn_method():
    model, x = nn.ModuleDict({"q_proj": nn.Linear(32, 8), "k_proj": nn.Linear(32, 8)}), varied(4, 32)
    model.k_proj.weight.data *= 5
    convert(model, Recipe("nvfp4", quantization_aware=True, scale_rule="even"))
    trained = model.q_proj(x)
    mx.convert(model, "nvfp4", method="rtn")
    assert_equal(model.q_proj(x), trained)


@pytest.mark.parametrize("format", ["fp8", "fp8_tensor", "fp8_block"])
def test_fine_tuning_for_fp8_sees_the_converted_models_operands(format):
    model = nn.ModuleDict({name: nn.Linear(160, 140, bias=False) for name in ("q_proj", "k_proj", "v_proj")})
    model.k_proj.weight.data *= 3.3
    x, grad = varied(9, 160), varied(9, 140)
    convert(model, Recipe(format, quantization_aware=True, activations=format))
    trained = model.q_proj(x)
    (weight_gradient,) = torch.autograd.grad(trained, model.q_proj.weight, grad)
    seen = torch.cat([mx.quantize(row[None], format).dequantize() for row in x])
    assert relative_error(weight_gradient, grad.T @ seen) < 1e-5 < 1e-2 < relative_error(seen, x)
    mx.convert(model, format, activations=format)
    assert_equal(model.q_proj(x), trained)


def test_what_cannot_be_converted_is_reported():
    model = nn.ModuleDict({"attention": nn.MultiheadAttention(32, 2), "table": nn.Embedding(8, 32)})
    model["experts"], model["packed"] = nn.ParameterList([varied(2, 8, 8)]), nn.Linear(32, 32)
    mx.convert(model["packed"], "mxfp4")
    report = convert(model, include="*")
    assert not report.converted
    reasons = {"attention": "MultiheadAttention", "table": "looked up", "experts": "no forward", "packed": "packed"}
    assert len(report.skipped) == 5
    for name, reason in report.skipped.items():
        assert reasons[name.split(".")[0]] in reason
    with pytest.raises(ValueError, match="matches no weight"):
        convert(model, exclude="atention")


def test_a_model_converts_on_the_meta_device():
    with torch.device("meta"):
        layer = nn.Linear(32, 8)
        convert(layer)
        assert layer(torch.empty(4, 32)).shape == (4, 8)
    layer.to_empty(device="cpu").reset_parameters()
    x = varied(4, 32)
    assert_equal(layer(x), mx.training.linear(x, layer.weight, layer.bias))


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_equals_eager_and_differs_from_unquantized(compiler):
    model, arguments = Mine(), (varied(50, 64), ends_of([20, 0, 30]))
    plain = model_step(model, model, *arguments)
    convert(model, exclude="before")
    torch.compiler.reset()
    actual = model_step(model, torch.compile(model, fullgraph=True, backend=compiler), *arguments)
    assert_steps_agree(actual, model_step(model, model, *arguments))
    assert relative_error(actual[0], plain[0]) > 0.01


MODELS = [
    ("llama", None),
    ("gpt2", None),
    *((kind, way) for kind in ("qwen3_moe", "gpt_oss") for way in ("eager", "grouped_mm", "batched_mm")),
]


def transformer(kind, way):
    return tiny_model(kind, **({"experts_implementation": way} if way else {}))


@pytest.mark.parametrize(("kind", "way"), MODELS)
def test_transformers_models_train(kind, way):
    model, tokens = transformer(kind, way), torch.randint(128, (2, 9))
    plain = model_step(model, lambda: model(tokens, labels=tokens).loss)
    report = convert(model)
    with OperatorCalls() as calls:
        actual = model_step(model, lambda: model(tokens, labels=tokens).loss)
    products = calls.counts["product"] + calls.counts["outer_product"]
    assert products == 3 * len(report.converted) or (way == "eager" and products > 3 * len(report.converted))
    assert (way is not None) == any("experts" in name for name in report.converted)
    gradients = [torch.cat([each.flatten() for each in results[1:]]) for results in (actual, plain)]
    assert 0.01 < relative_error(*gradients) < 0.4


@pytest.mark.parametrize(("format", "activations"), [("nvfp4", None), ("nvfp4", "nvfp4"), ("mxfp4", "mxfp8")])
@pytest.mark.parametrize(("kind", "way"), MODELS)
def test_quantization_aware_forward_equals_the_converted_models(kind, way, format, activations):
    model, tokens = transformer(kind, way), torch.randint(128, (2, 9))
    report = convert(model, Recipe(format, quantization_aware=True, activations=activations))
    model(tokens, labels=tokens).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    trained = model(tokens).logits
    plain = copy.deepcopy(model)
    undo(plain)
    assert relative_error(trained, plain(tokens).logits) > 0.01
    assert set(mx.convert(model, format, activations).converted) == set(report.converted)
    assert_equal(model(tokens).logits, trained)


@pytest.mark.parametrize("kind", ["mixtral", pytest.param("gpt_oss", marks=pytest.mark.slow)])
def test_transformers_experts_compile(kind):
    experts = transformer(kind, "grouped_mm").model.layers[0].mlp.experts
    arguments = varied(20, 64), torch.randint(4, (20, 2)), torch.rand(20, 2)
    plain = model_step(experts, experts, *arguments)
    convert(experts)
    torch.compiler.reset()
    actual = model_step(experts, torch.compile(experts, fullgraph=True, backend="aot_eager"), *arguments)
    assert_steps_agree(actual, model_step(experts, experts, *arguments))
    assert relative_error(actual[0], plain[0]) > 0.01


def test_the_converter_for_torchtitan_says_what_it_needs(monkeypatch):
    for name in [name for name in sys.modules if "torchtitan" in name.split(".")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "torchtitan", None)
    with pytest.raises(ImportError, match=r"torchtitan 0.4, on torch 2.15.*\[torchtitan\]"):
        importlib.import_module("mxtensor.integrations.torchtitan")
