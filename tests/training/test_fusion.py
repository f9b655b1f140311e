"""Gated MLPs and experts whose activation runs inside the casts, against the same modules unfused."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from mxtensor.training import PRODUCT_OPS, Recipe, convert, monitor, undo
from mxtensor.training._intercept import FUSION
from tests.support.models import tiny_model
from tests.support.numerics import assert_equal, relative_error, varied
from tests.support.spies import OperatorCalls
from tests.training.support import leaf, step

pytestmark = pytest.mark.filterwarnings("error:.*trains unquantized")
RECAST = Recipe(recast_weights=True)
NEAREST_NVFP4 = Recipe("nvfp4", stochastic_rounding=False, recast_weights=True)


class Mlp(nn.Module):
    def __init__(self, activation=None, bias=False, between=lambda self, hidden: hidden):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(40, 72, bias), nn.Linear(40, 72, bias), nn.Linear(72, 24, bias)
        self.activation = activation or nn.SiLU()
        self.between = between

    def forward(self, x):
        return self.c(self.between(self, self.activation(self.b(x)) * self.a(x)))


class Joined(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(40, 100, bias=False), nn.Linear(50, 24)

    def forward(self, x):
        gate, up = self.first(x).chunk(2, -1)
        return self.last(up * F.silu(gate))


class Routed(nn.Module):
    """A transformers model's experts, under fixed choices. The last is never chosen."""

    def __init__(self, kind, choices=3):
        super().__init__()
        self.experts = tiny_model(kind).model.layers[0].mlp.experts
        self.register_buffer("choices", torch.randint(choices, (50, 2)))
        self.shares = nn.Parameter(torch.rand(50, 2))
        for name, parameter in self.experts.named_parameters():
            nn.init.normal_(parameter, std=1 if "bias" in name else 0.3)

    def forward(self, x):
        return self.experts(x, self.choices, self.shares)


MODULES = {
    "SiLU": lambda: (Mlp(), leaf(2, 25, 40)),
    "GELU with biases": lambda: (Mlp(partial(F.gelu, approximate="tanh"), bias=True), leaf(50, 40)),
    "joined": lambda: (Joined(), leaf(50, 40)),
    "qwen3_moe": lambda: (Routed("qwen3_moe"), leaf(50, 64)),
    "gpt_oss": lambda: (Routed("gpt_oss"), leaf(50, 64)),
}


def unfused(model):
    model = copy.deepcopy(model)
    for module in model.modules():
        vars(module).pop(FUSION, None)
    return model


def weighted(out):
    """Gives each value a gradient of its own."""
    return out * torch.arange(out.numel()).sin().to(out.dtype).view(out.shape)


def run(model, x, function=None):
    """The results of a step, and the operators that made them."""
    operands = [each for each in (x, *model.parameters()) if each.requires_grad]
    with OperatorCalls() as calls:
        return step(lambda *_: weighted((function or model)(x)), operands), calls.counts


def assert_close(actual, expected, tolerance=2e-3):
    """Rounding to MXFP8 is some twenty times that, so this is room for a few codes that differ."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == theirs.dtype and relative_error(ours, theirs) < tolerance


@pytest.mark.parametrize("recipe", ["mxfp8", RECAST, NEAREST_NVFP4], ids=str)
@pytest.mark.parametrize("kind", MODULES)
def test_fused_equals_unfused(kind, recipe):
    model, x = MODULES[kind]()
    plain, _ = run(model, x)
    convert(model, recipe)
    (actual, fused_calls), (expected, calls) = run(model, x), run(unfused(model), x)
    assert_close(actual, expected)
    assert relative_error(actual[0], plain[0]) > 0.01
    assert all(fused_calls[name] == calls[name] for name in ("product", "outer_product"))
    assert fused_calls != calls and bool(fused_calls["gated_cast"]) == (recipe != NEAREST_NVFP4)


@pytest.mark.parametrize("autocast", [False, True])
def test_an_activation_without_rounding_changes_no_bit_in_bfloat16(autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    model, x = Mlp(nn.ReLU(), bias=True).to(dtype), varied(50, 40, dtype=dtype)
    convert(model)
    with torch.autocast("cpu", enabled=autocast):
        (actual, calls), (expected, _) = run(model, x), run(unfused(model), x)
    assert calls["gated_cast"] and all(map(torch.equal, actual, expected))


def test_experts_under_autocast_and_with_float32_shares():
    model, x = MODULES["qwen3_moe"]()
    convert(model)
    with torch.autocast("cpu"):
        assert_close(run(model, x)[0], run(unfused(model), x)[0], 0.04)
    model.experts.bfloat16()
    x = x.detach().bfloat16().requires_grad_()
    assert_close(run(model, x)[0], run(unfused(model), x)[0], 0.01)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_choices_of_another_ranks_experts_add_nothing(kind):
    model, x = Routed(kind, choices=5), leaf(50, 64)
    model.experts._is_expert_parallel = True
    model.shares.data[model.choices == 4] = 0
    convert(model)
    assert_close(run(model, x)[0], run(unfused(model), x)[0])


@pytest.mark.parametrize("frozen", [("x", "a"), ("x", "a", "b"), ("a", "b", "c")])
def test_frozen_operands_get_no_product(frozen):
    model, x = Mlp(bias=True), leaf(50, 40)
    convert(model, RECAST)
    for name in frozen:
        (x if name == "x" else getattr(model, name).weight).requires_grad_(False)
    (actual, fused_calls), (expected, calls) = run(model, x), run(unfused(model), x)
    assert_close(actual, expected)
    assert fused_calls["gated_cast"] and fused_calls["product"] == calls["product"]


@pytest.mark.parametrize("kind", ["GELU with biases", "qwen3_moe"])
def test_checkpoints_monitors_and_pipelines_change_no_result_and_repeat_no_product(kind):
    model, x = MODULES[kind]()
    convert(model, RECAST)
    expected, usual = run(model, x)
    policy = partial(create_selective_checkpoint_contexts, PRODUCT_OPS)
    with monitor(model) as readings:
        actual, calls = run(model, x, partial(checkpoint, model, use_reentrant=False, context_fn=policy))
    assert all(map(torch.equal, actual, expected)) and calls["product"] == usual["product"]
    with monitor(twin := unfused(model)) as unfused_readings:
        run(twin, x)
    for name, operands in unfused_readings.layers.items():
        for operand, reading in operands.items():
            assert readings.layers[name][operand].error == pytest.approx(reading.error, rel=0.01)
    with OperatorCalls() as split:
        _, groups = stage_backward_input([weighted(model(x)).sum()], None, [x], model.parameters())
        stage_backward_weight(model.parameters(), groups)
    assert all(split.counts[name] == usual[name] for name in ("product", "outer_product"))
    assert_close([each.grad for each in (x, *model.parameters())], expected[1:])


@pytest.mark.parametrize("kind", ["SiLU", *(pytest.param(kind, marks=pytest.mark.slow) for kind in list(MODULES)[1:])])
def test_compiled_is_fused_and_equals_eager(kind):
    model, x = MODULES[kind]()
    convert(model, RECAST)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True)
    with torch.profiler.profile() as profile:
        actual = step(lambda *_: weighted(compiled(x)), [x, *model.parameters()])
    assert "mxtensor::gated_cast" in {event.name for event in profile.events()}
    assert_close(actual, run(model, x)[0], 1e-5)


def double_output(module, inputs, output):
    return 2 * output


EDITS = {
    "hook": lambda model, patch: model.b.register_forward_hook(double_output),
    "activation's hook": lambda model, patch: model.activation.register_forward_hook(double_output),
    "backward hook": lambda model, patch: model.c.register_full_backward_pre_hook(lambda _, grads: (2 * grads[0],)),
    "adapter": lambda model, patch: setattr(model, "c", nn.Sequential(model.c, nn.Tanh())),
    "parametrization": lambda model, patch: nn.utils.parametrize.register_parametrization(model.a, "weight", nn.Tanh()),
    "other activation": lambda model, patch: setattr(model, "activation", nn.Tanh()),
    "setting": lambda model, patch: setattr(model, "between", lambda self, hidden: -hidden),
    "class's code": lambda model, patch: patch.setattr(Mlp, "forward", lambda self, x: self.c(self.a(x) + self.b(x))),
    "layer's forward": lambda model, patch: setattr(model.a, "forward", partial(nn.Linear.forward, model.a)),
    "one layer undone": lambda model, patch: undo(model.c),
    "another recipe": lambda model, patch: convert(model, "mxfp8_e5m2", include="a"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_module_that_was_edited_runs_its_own_code(edit, monkeypatch):
    model, x = MODULES["SiLU"]()
    convert(model)
    EDITS[edit](model, monkeypatch)
    (actual, calls), (expected, _) = run(model, x), run(unfused(model), x)
    assert not calls["gated_cast"] and all(map(torch.equal, actual, expected))


def keep(module, hidden):
    module.last_hidden = hidden
    return hidden


@pytest.mark.parametrize(
    "between",
    [
        lambda self, hidden: F.dropout(hidden, 0.001, self.training),
        lambda self, hidden: hidden * (torch.rand(()) < 0.999),
        lambda self, hidden: (hidden + hidden.detach()) / 2,
        lambda self, hidden: hidden.clamp(max=1000),
        keep,
    ],
    ids=["dropout", "layer drop", "other gradient", "clamp", "side effect"],
)
def test_a_module_that_does_more_is_not_fused(between):
    model = Mlp(between=between).eval()
    generator = torch.get_rng_state()
    convert(model)
    assert FUSION not in vars(model) and torch.equal(generator, torch.get_rng_state())


def test_experts_keep_an_implementation_or_a_limit_that_was_chosen():
    model, x = MODULES["gpt_oss"]()
    convert(model)
    assert run(model, x)[1]["gated_cast"]
    for holder, name, value in (("experts", "limit", 1.0), ("config", "_experts_implementation", "eager")):
        edited = copy.deepcopy(model)
        setattr(edited.experts if holder == "experts" else edited.experts.config, name, value)
        with OperatorCalls() as calls:
            edited(x)
        assert not calls.counts["gated_cast"]


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_transformers_model_is_fused_through_copies_and_comes_back(kind):
    model, tokens = tiny_model(kind), torch.randint(128, (1, 9))
    names, attributes = list(model.state_dict()), [set(vars(module)) for module in model.modules()]
    convert(model)
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with OperatorCalls() as calls:
            logits = each(tokens).logits
        assert calls.counts["gated_cast"] == 2
        assert_equal(logits, model(tokens).logits)
    assert list(model.state_dict()) == names
    undo(model)
    assert [set(vars(module)) for module in model.modules()] == attributes


def test_bad_input_gets_the_usual_error():
    model, _ = MODULES["SiLU"]()
    convert(model)
    with pytest.raises(RuntimeError, match="41 columns meet 40 rows"):
        model(varied(4, 41))
    assert model(varied(0, 40)).shape == (0, 24)


def test_a_block_of_qwen3_30b_saves_under_two_thirds_of_bfloat16s_bytes():
    pytest.importorskip("transformers")
    from benchmarks.training_model import block_bytes

    assert block_bytes(RECAST) < 2 / 3 * block_bytes(None)
