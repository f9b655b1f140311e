"""Converted means quantized: each product with a weight is reached wherever it is made, or the user is told."""

import copy
import inspect
import io
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import mxtensor as mx
from mxtensor._model.readers import names_weight_of
from mxtensor.training import Recipe, convert, grouped_mm, linear, undo
from tests.support.models import tiny_model
from tests.support.numerics import assert_equal, relative_error, varied
from tests.training.support import assert_steps_agree, counted_products, ends_of, leaf, step

pytestmark = pytest.mark.filterwarnings("error:.*trains unquantized")
SOMETIMES_COMPILED = pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
ENDS = ends_of([20, 28])


class Spelled(nn.Module):
    def __init__(self, spelling, shape=(2, 24, 40)):
        super().__init__()
        self.experts = nn.Parameter(varied(*shape))
        self.spelling = spelling

    def forward(self, x):
        return self.spelling(x, self.experts)


def runner(module, compiled):
    torch.compiler.reset()
    return torch.compile(module, fullgraph=True, backend="aot_eager") if compiled else module


def assert_same_step(run, reference, x, parameters, products=3):
    """The same output and gradients, from so many quantized products."""
    grad = varied(*reference(x, *parameters).shape)
    actual = step(lambda x, *_: run(x), [x, *parameters], grad)
    assert_steps_agree(actual, step(reference, [x, *parameters], grad))
    with counted_products() as counted:  # After compiling, whose own calls would count.
        step(lambda x, *_: run(x), [x, *parameters], grad)
    assert len(counted) == products


def first(x, w):
    return linear(x, w[0])


def both(x, w):
    return linear(x, w.flatten(0, 1))


def halves(x, w):
    return grouped_mm(x.view(2, 24, 40), w.mT)


def both_halves(x, w):
    return linear(x.view(2, 24, 40).transpose(0, 1).flatten(1), w.transpose(0, 1).flatten(1))


SPELLINGS = {
    "einsum": (lambda x, w: torch.einsum("ti,oi->to", x, w[0]), first),
    "implicit einsum": (lambda x, w: torch.einsum("bi, ai", [w[0], x]), first),
    "ellipsis": (lambda x, w: torch.einsum("...i,oi->...o", x.view(6, 8, 40), w[0]).view(48, 24), first),
    "batched einsum": (lambda x, w: torch.einsum("eti,eoi->eto", x.view(2, 24, 40), w), halves),
    "einsum of all experts": (lambda x, w: torch.einsum("ti,eoi->teo", x, w).flatten(1), both),
    "summed experts": (lambda x, w: torch.einsum("ti,eoi->to", x, w), lambda x, w: both(x, w).view(48, 2, 24).sum(1)),
    "gated einsum": (
        lambda x, w: torch.einsum("te,ti,eoi->to", x[:, :2], x, w),
        lambda x, w: (both(x, w).view(48, 2, 24) * x[:, :2, None]).sum(1),
    ),
    "tensordot": (lambda x, w: torch.tensordot(x, w, dims=([-1], [2])).flatten(1), both),
    "tensordot by count": (lambda x, w: torch.tensordot(x, w[0].T, 1), first),
    "inner": (lambda x, w: torch.inner(x, w[0]), first),
    "mv": (lambda x, w: w[0].mv(x[0]), lambda x, w: first(x[0], w)),
    "addmv": (lambda x, w: torch.addmv(x[1, :24], w[0], x[0], beta=2), lambda x, w: first(x[0], w) + 2 * x[1, :24]),
    "linalg": (lambda x, w: torch.linalg.matmul(x, w.mT[0]), first),
    "operator": (lambda x, w: torch.ops.aten.mm.default(x, w[0].T), first),
    "in place": (lambda x, w: x.new_zeros(48, 24).addmm_(x, w[0].T), first),
    "addbmm": (lambda x, w: torch.addbmm(x.new_zeros(()), x.view(2, 24, 40), w.mT), both_halves),
    "broadcast": (lambda x, w: (x @ w.mT).transpose(0, 1).flatten(1), both),
    "broadcast batch": (lambda x, w: (x.view(2, 24, 40) @ w[:1].mT).view(48, 24), first),
    "expand": (lambda x, w: torch.bmm(x[None], w[:1].expand(1, -1, -1).mT)[0], first),
    "iteration": (lambda x, w: x @ torch.cat([matrix for matrix in w]).T, both),  # noqa: C416
    "stack": (lambda x, w: torch.bmm(x.view(2, 24, 40), torch.stack([w[0].T, w[1].T])), halves),
    "copy": (lambda x, w: F.linear(x, torch.empty_like(w[0]).copy_((+w)[0].clone())), first),
    "cast": (lambda x, w: F.linear(x, w.to(torch.float64).type_as(x)[0]), first),
}


@SOMETIMES_COMPILED
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_three_quantized_products(name, compiled):
    spelling, reference = SPELLINGS[name]
    module, x = Spelled(spelling), leaf(48, 40)
    plain = module(x)
    convert(module, strict=True)
    assert_same_step(runner(module, compiled), reference, x, [module.experts])
    assert 0.01 < relative_error(module(x), plain) < 0.1


@SOMETIMES_COMPILED
def test_a_product_that_is_quantized_by_hand_keeps_its_own_recipe(compiled):
    def by_hand(x, w):
        return linear(x, w[0], None, Recipe(high_precision="output"))

    module = Spelled(by_hand)
    convert(module, "nvfp4", strict=True)
    assert_same_step(runner(module, compiled), by_hand, leaf(48, 40), [module.experts], products=2)


def test_fine_tuning_keeps_each_experts_own_scale_in_an_einsum():
    recipe = Recipe("nvfp4", quantization_aware=True)
    module, x = Spelled(lambda x, w: torch.einsum("ti,eoi->eto", x, w)), varied(48, 40)
    module.experts.data[0] *= 77
    convert(module, recipe)
    assert_equal(module(x), grouped_mm(x.expand(2, -1, -1), module.experts.mT, recipe=recipe))


def test_a_deep_copy_of_a_weight_is_a_weight_and_is_stored_plainly():
    def spelling(x, w):
        module.kept = copy.deepcopy(w.detach()[0])
        return x @ module.kept.T

    module, x = Spelled(spelling), varied(8, 40)
    convert(module)
    assert_equal(module(x), first(x, module.experts))
    assert b"Tracked" not in pickle.dumps(module.kept)


class Pair(nn.Linear):
    def __init__(self, shape=(2, 24, 40)):
        super().__init__(shape[2], shape[0] * shape[1], bias=False)
        self.weight = nn.Parameter(varied(*shape))

    def forward(self, x):
        return F.linear(x, self.weight.flatten(0, 1))


def test_stacked_gate_and_up():
    experts = Spelled(lambda x, w: F.grouped_mm(x, w.flatten(1, 2).mT, offs=ENDS), (2, 2, 24, 40))
    model = nn.ModuleDict({"routed": experts, "pair": Pair(), "moe": type("Patches", (nn.Conv2d,), {})(2, 2, 2)})
    assert list(convert(model, strict=True).converted) == ["routed.experts", "pair.weight"]
    assert_same_step(experts, lambda x, w: grouped_mm(x, w.flatten(1, 2).mT, ENDS), leaf(48, 40), [experts.experts])
    assert_same_step(model.pair, both, leaf(48, 40), [model.pair.weight])


def joined(*layers):
    return torch.cat([layer.weight for layer in layers])


class Borrower(nn.Module):
    """It never calls `gate_proj` and `up_proj`, and `experts` has no forward."""

    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(40, 24, bias=False), nn.Linear(40, 24, bias=False)
        self.down = nn.Linear(48, 32, bias=False)
        self.experts = nn.ParameterList([varied(2, 32, 16)])

    def forward(self, x, scale=1):
        return (
            F.grouped_mm(self.down(F.linear(x, joined(self.gate_proj, self.up_proj))), self.experts[0], offs=ENDS)
            * scale
        )


@SOMETIMES_COMPILED
@pytest.mark.parametrize(("recipe", "products"), [("mxfp8", 9), (Recipe(high_precision="output"), 6)], ids=str)
def test_a_module_that_multiplies_by_its_childrens_weights(recipe, products, compiled):
    def reference(x, gate, up, down, experts):
        return grouped_mm(
            linear(linear(x, torch.cat([gate, up]), None, recipe), down, None, recipe), experts, ENDS, recipe
        )

    model, x = Borrower(), leaf(48, 40)
    plain, attributes = model(x), [set(vars(module)) for module in model.modules()]
    assert len(convert(model, recipe, include="*", strict=True).converted) == 4
    assert_same_step(runner(model, compiled), reference, x, list(model.parameters()), products)
    twin = pickle.loads(pickle.dumps(model))
    assert_equal(twin(x), model(x))
    assert list(inspect.signature(twin.forward).parameters) == ["x", "scale"]
    assert len(undo(model)) == 4
    assert_equal(model(x), plain)
    assert [set(vars(module)) - {"_is_torch_compile"} for module in model.modules()] == attributes


def test_a_class_names_the_weights_that_it_spells_out():
    class Block(nn.Module):
        def forward(self, x):
            return self.project(self.called(x.to(self.called.weight.dtype)))

        def project(self, x):
            return x @ self.read.weight.T

    assert [names_weight_of(Block, child) for child in ("read", "called", "absent")] == [True, False, False]


def test_only_the_modules_that_read_a_weight_are_intercepted():
    model = tiny_model("qwen3_moe")
    holders = {name.rpartition(".")[0] for name in convert(model).converted}
    assert {name for name, module in model.named_modules() if "forward" in vars(module)} == holders


def test_a_data_parallel_replica_multiplies_by_its_own_weights():
    def broadcast(tensors, devices, detach=False):
        return [[tensor * (index + 2) for tensor in tensors] for index in range(len(devices))]

    model, x = nn.Sequential(nn.Linear(40, 40, bias=False), Borrower()), leaf(48, 40)
    convert(model, include="*", strict=True)
    with mock.patch.dict(nn.parallel.replicate.__globals__, _broadcast_coalesced_reshape=broadcast):
        replica = nn.parallel.replicate(model, [0, 1])[0]
    with counted_products() as counted:
        assert_equal(replica(x), model(x) * 2**4)
    assert len(counted) == 8


def test_an_inner_compiled_grouped_product():
    module = Spelled(runner(lambda x, w: F.grouped_mm(x, w.mT, offs=ENDS), compiled=True))
    convert(module, strict=True)
    assert_same_step(module, lambda x, w: grouped_mm(x, w.mT, ENDS), leaf(48, 40), [module.experts])


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["mxfp8", Recipe(high_precision="output")], ids=str)
def test_an_inner_compiled_function_tells_a_weight_from_its_like(recipe):
    def multiply(x, w):
        return x @ w.mT[0]

    inner, other = runner(multiply, compiled=True), varied(2, 24, 40)
    module = Spelled(lambda x, w: inner(x, w.clone()) + inner(x, other) + inner(x, w))

    def reference(x, w):
        return linear(x, w[0], None, recipe) + multiply(x, other) + linear(x, w[0], None, recipe)

    convert(module, recipe, strict=True)
    products = 6 if recipe == "mxfp8" else 4
    assert_same_step(module, reference, leaf(48, 40), [module.experts], products)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(module, reference, leaf(48, 40), [module.experts], products)


@SOMETIMES_COMPILED
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_the_module(reentrant, compiled):
    module = Spelled(lambda x, w: checkpoint(lambda x: (x @ w[0].T).sin(), x, use_reentrant=reentrant))
    x = leaf(48, 40)
    convert(module, strict=True)
    out = runner(module, compiled)(x)
    out.sum().backward()
    assert_steps_agree([out, x.grad, module.experts.grad], step(lambda x, w: first(x, w).sin(), [x, module.experts]))


def test_adapters_stay_unquantized():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(nn.Sequential(nn.Linear(40, 24, bias=False)), peft.LoraConfig(target_modules=["0"]))
    layer, x = model.base_model.model[0], leaf(48, 40)
    down, up = layer.lora_A["default"].weight, nn.init.normal_(layer.lora_B["default"].weight)
    assert len(convert(model, strict=True).converted) == 1
    assert_same_step(model, lambda x, down, up: linear(x, layer.weight) + x @ down.T @ up.T, x, [down, up], products=2)


UNREACHED = {
    "scaled": lambda x, w: x @ (w[0].T * 2),
    "scaled as well": lambda x, w: x @ w[0].T + x @ (w[1] * 2).T,
    "joined to others": lambda x, w: x @ torch.cat([w[0], x]).T,
    "convolution as well": lambda x, w: F.conv1d(x[None, :24], w).sum() + x @ w[0].T,
    "multi_dot": lambda x, w: torch.linalg.multi_dot([x, w[0].T, w[1]]),
    "broadcast and sum": lambda x, w: (x[:, None] * w.mT[0].T).sum(-1),
}


@SOMETIMES_COMPILED
@pytest.mark.parametrize("name", UNREACHED)
def test_a_product_out_of_reach_warns_or_raises(name, compiled):
    module, x = Spelled(UNREACHED[name]), varied(48, 40)
    convert(module)
    with pytest.warns(UserWarning, match="Spelled.experts .* trains unquantized"):
        runner(module, compiled)(x)
    convert(module, strict=True)
    with pytest.raises(RuntimeError, match=r"Spelled.experts .* trains unquantized"):
        runner(module, compiled)(x)


def test_a_product_that_no_mode_can_see_is_found_by_its_gradient():
    def hidden(x, w):
        with torch._C.DisableTorchFunction():
            return {"out": x @ w[0].T}

    module = Spelled(hidden)
    convert(module, strict=True)
    with pytest.raises(RuntimeError, match="no product that can be quantized"):
        module(varied(4, 40))


@SOMETIMES_COMPILED
def test_what_is_no_product_is_no_fault(compiled):
    def unrecorded(x, w):
        with torch.no_grad():
            return x @ w[0].T

    for spelling in (lambda x, w: x.to(w.dtype) * w.shape[0], lambda x, w: x @ w[0].T + w.square().sum(), unrecorded):
        module = Spelled(spelling)
        convert(module, strict=True)
        assert runner(module, compiled)(varied(4, 40)).isfinite().all()


def test_strict_refuses_what_it_can_foresee_and_changes_nothing():
    model = nn.ModuleDict(
        {"first": nn.Linear(8, 8), "attention": nn.MultiheadAttention(8, 2), "table": nn.Embedding(4, 8)}
    )
    with pytest.raises(RuntimeError, match=r"attention.in_proj_weight cannot be reached, nor those of 1 more"):
        convert(model, strict=True)
    assert undo(model) == []
    assert list(convert(model, include="*", exclude="attention", strict=True).converted) == ["first.weight"]


def test_strictness_is_stored_with_the_model():
    model = Borrower()
    convert(model, exclude="up_proj", strict=True)
    torch.save(model, file := io.BytesIO())
    with pytest.raises(RuntimeError, match=r"Borrower.gate_proj.weight is changed, or joined"):
        torch.load(io.BytesIO(file.getvalue()), weights_only=False)(varied(48, 40))
    assert mx.training.undo(model)
