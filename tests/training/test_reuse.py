"""What is cast once and used again, and how torch's own tools see the products."""

import copy
import pickle
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from mxtensor.training import PRODUCT_OPS, Recipe, _reuse, convert, grouped_mm, linear, undo
from mxtensor.training._recipe import PRODUCTS
from tests.support.numerics import assert_equal, varied
from tests.support.spies import OperatorCalls
from tests.training.support import ends_of, leaf, step

AWARE = Recipe("mxfp8", quantization_aware=True, activations="mxfp8")
KINDS = {
    "linear": (lambda a, b, recipe: linear(a, b, None, recipe), (50, 40), (24, 40)),
    "experts": (lambda a, b, recipe: grouped_mm(a, b, ends_of([20, 30]), recipe), (50, 40), (2, 40, 24)),
    "outer": (lambda a, b, recipe: grouped_mm(a, b, ends_of([20, 30]), recipe), (40, 50), (50, 24)),
}
EACH_PRODUCT = [
    *((kind, recipe) for kind in KINDS for recipe in ("mxfp8", Recipe(high_precision=PRODUCTS))),
    ("linear", AWARE),
    ("experts", AWARE),
]
FLOPS = 2 * 50 * 40 * 24


def flops_of(function):
    with FlopCounterMode(display=False) as counter:
        result = function()
    return counter.get_total_flops(), result


@pytest.mark.parametrize(("kind", "recipe"), EACH_PRODUCT, ids=str)
def test_each_product_is_counted_and_a_split_backward_pass_makes_it_once(kind, recipe):
    function, *shapes = KINDS[kind]
    operands = [leaf(*shape) for shape in shapes]
    count, expected = flops_of(lambda: step(partial(function, recipe=recipe), operands))
    assert count == 3 * FLOPS
    out = function(*operands, recipe).sum()
    for operand, gradient in zip(operands, expected[1:], strict=True):
        count, (actual,) = flops_of(partial(torch.autograd.grad, out, operand, retain_graph=True))
        assert count == FLOPS and torch.equal(actual, gradient)
        assert flops_of(partial(out.backward, inputs=[operand], retain_graph=True))[0] == FLOPS
        assert_equal(operand.grad, gradient)


def test_a_bias_alone_needs_no_product():
    bias = leaf(24)
    out = linear(leaf(50, 40), leaf(24, 40), bias).sum()
    count, (gradient,) = flops_of(partial(torch.autograd.grad, out, bias))
    assert count == 0 and (gradient == 50).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("recipe", ["mxfp8", Recipe(cache_weights=True)], ids=str)
def test_a_selective_checkpoint_saves_the_products(kind, recipe):
    function, *shapes = KINDS[kind]
    operands = [leaf(*shape) for shape in shapes]

    def block(a, b):
        return function(a, b, recipe).sin()

    policy = partial(create_selective_checkpoint_contexts, PRODUCT_OPS)
    with OperatorCalls() as calls:
        actual = step(partial(checkpoint, block, use_reentrant=False, context_fn=policy), operands)
    assert calls.counts["product"] + calls.counts["outer_product"] == 3
    assert all(map(torch.equal, actual, step(block, operands)))


class Readers(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 32, bias=False) for _ in range(3))
        convert(self, recipe)

    def forward(self, x, between=lambda x: x):
        return torch.stack([layer(between(x)) for layer in self.layers])


def saved_bytes(model, *arguments):
    storages = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda each: storages.add(each.untyped_storage()), lambda _: None):
        model(*arguments)
    return sum(each.nbytes() for each in storages - {parameter.untyped_storage() for parameter in model.parameters()})


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("options", [{}, {"format": "nvfp4"}, {"quantization_aware": True, "activations": "mxfp8"}])
def test_a_shared_input_is_saved_once_and_changes_no_bit(options, autocast):
    model, x = Readers(Recipe(**options, recast_weights=True)), leaf(2, 32, 64)
    results = []
    with torch.autocast("cpu", enabled=autocast):
        assert 3 * saved_bytes(model, x) == saved_bytes(model, x, torch.clone)
        for between in (lambda x: x, torch.clone):
            torch.manual_seed(1)
            results.append(step(lambda x, *_, between=between: model(x, between), [x, *model.parameters()]))
    assert all(map(torch.equal, *results))


@pytest.mark.slow
def test_the_compiler_saves_a_shared_input_once_too():
    model, x = Readers(Recipe(recast_weights=True)), leaf(2, 32, 64)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager_decomp_partition")
    compiled(x)
    assert saved_bytes(compiled, x) == saved_bytes(model, x)


def test_a_shared_input_is_cast_once_with_or_without_values():
    for device in ("cpu", "meta"):
        model, x = Readers("mxfp8").to(device), leaf(50, 64).to(device)
        for _ in range(2):
            with OperatorCalls() as calls:
                model(x)
            assert calls.counts == {"dual_cast": 4, "product": 3}


def test_experts_share_an_input_only_under_the_same_offsets():
    x, offsets, stacks = leaf(50, 40), ends_of([20, 30]), [leaf(2, 40, 24) for _ in range(3)]
    with OperatorCalls() as calls:
        outs = [grouped_mm(x, stack, offsets) for stack in stacks[:2]]
    assert calls.counts["dual_cast"] == 3
    offsets.data[0] = 5
    outs.append(grouped_mm(x, stacks[2], offsets))
    expected = step(lambda stack: grouped_mm(x.clone(), stack, ends_of([5, 45])), stacks[2:])
    assert_equal(torch.autograd.grad(outs[2].sum(), stacks[2])[0], expected[1])


WRITES = {
    "in place": lambda tensor: tensor.detach().mul_(3),
    "data": lambda tensor: tensor.data[-1, -1:].add_(100),
    "new data": lambda tensor: setattr(tensor, "data", tensor.data * 3),
    "numpy": lambda tensor: tensor.detach().numpy().__imul__(3),
    "swapped rows": lambda tensor: tensor.data.copy_(tensor.data.flip(0)),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_shared_input_is_never_stale(write):
    (first, second, _), x = Readers("mxfp8").layers, leaf(50, 64)
    first(x)
    WRITES[write](x)
    actual = step(lambda _: second(x), [second.weight])
    assert all(map(torch.equal, actual, step(lambda _: second(x.clone()), [second.weight])))


def test_without_hashes_a_write_in_place_is_still_seen():
    (first, second, _), x = Readers("mxfp8").to("meta").layers, torch.ones(50, 64, device="meta")
    with OperatorCalls() as calls:
        first(x)
        second(x.mul_(2))
    assert calls.counts["dual_cast"] == 4


def test_an_inputs_casts_go_when_it_does():
    x = leaf(50, 64)
    Readers("mxfp8")(x)
    rows = weakref.ref(_reuse._recent.inputs[-1].casts.rows.data)
    del x
    assert rows() is None


def fused_adamw(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.AdamW([weight], 0.5, fused=True).step()


@pytest.mark.parametrize("write", [*WRITES.values(), fused_adamw], ids=[*WRITES, "fused AdamW"])
@pytest.mark.parametrize("options", [{}, {"format": "nvfp4", "recast_weights": True}, {"quantization_aware": True}])
def test_cached_weights_are_cast_once_for_each_change(options, write):
    weight, x = nn.Parameter(varied(24, 40)), leaf(50, 40)

    def run(cached):
        torch.manual_seed(1)
        with OperatorCalls() as calls:
            results = step(partial(linear, recipe=Recipe(**options, cache_weights=cached)), [x, weight])
        return results, calls.counts

    for _ in range(2):
        (expected, usual), (first, cold), (second, warm) = run(False), run(True), run(True)
        assert all(map(torch.equal, first, expected)) and all(map(torch.equal, second, expected))
        assert cold == usual and warm != usual
        assert (warm["dual_cast"], warm["quantize"]) == ((0, 0) if options.get("quantization_aware") else (2, 0))
        write(weight)


def test_a_cached_weight_follows_the_scale_that_it_shares():
    names = ("q_proj", "k_proj")
    cached = nn.ModuleDict({name: nn.Linear(32, 32) for name in names})
    usual, x = copy.deepcopy(cached), varied(4, 32)
    for model in (cached, usual):
        convert(model, Recipe("nvfp4", quantization_aware=True, cache_weights=model is cached))
    before = cached["q_proj"](x)
    for model in (cached, usual):
        model["k_proj"].weight.data *= 1.3
    assert torch.equal(cached["q_proj"](x), usual["q_proj"](x)) and not torch.equal(before, usual["q_proj"](x))


def test_casts_survive_inference_mode_and_a_checkpoint_that_saves_everything():
    x = leaf(50, 64)
    model = Readers(Recipe(cache_weights=True))
    usual = copy.deepcopy(model)
    convert(usual)
    with torch.inference_mode():
        model(x)
    policy = partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE)
    model.layers[0](x)  # What is known before the checkpoint differs from what is known when it runs again.
    actual = step(lambda x, *_: checkpoint(model, x, use_reentrant=False, context_fn=policy), [x, *model.parameters()])
    assert all(map(torch.equal, actual, step(lambda x, *_: usual(x), [x, *usual.parameters()])))


def test_cached_casts_go_with_their_weight_or_with_undo():
    kept, dropped = (Readers(Recipe(cache_weights=True)) for _ in range(2))
    for model in (kept, dropped):
        model(varied(4, 64))
    assert len(_reuse._weights) >= 6
    count = len(_reuse._weights)
    dropped.layers[0].weight.data = torch.ones(32, 64)
    assert len(_reuse._weights) == count - 1
    undo(kept)
    assert not _reuse._weights


def test_a_recipe_pickled_without_the_newer_options_has_their_defaults():
    old = Recipe("nvfp4")
    del vars(old)["cache_weights"], vars(old)["gather_packed"]
    loaded = pickle.loads(pickle.dumps(old))
    assert loaded == Recipe("nvfp4") and hash(loaded) == hash(Recipe("nvfp4")) and repr(loaded) == "Recipe('nvfp4')"
