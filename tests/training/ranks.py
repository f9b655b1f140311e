"""Checks that run on each of two gloo ranks. Each computes the one-process answer itself, and compares."""

import copy
import datetime
import json
import os
import traceback
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import mxtensor as mx
from mxtensor.training import Recipe, combine, convert, dispatch, grouped_mm, linear, local_experts
from tests.support.numerics import assert_equal, relative_error, varied
from tests.support.spies import OperatorCalls
from tests.training.support import counted_products, ends_of, leaf, step
from tests.training.test_fusion import Mlp
from tests.training.test_reach import Pair, Spelled, runner

CHECKS = {}


def check(**variants):
    def register(function):
        for name, arguments in (variants or {"": ()}).items():
            CHECKS[f"{function.__name__} {name}".strip()] = function, arguments
        return function

    return register


def main(rank, folder):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    os.chdir(folder)
    outcomes = {}
    for name, (function, arguments) in CHECKS.items():
        torch.manual_seed(0)
        try:
            function(*arguments)
            outcomes[name] = None
        except BaseException:
            outcomes[name] = traceback.format_exc()
            break  # The ranks may be out of step now.
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    os._exit(0)  # Closing the sockets frees a peer that still waits.


def mesh():
    return init_device_mesh("cpu", (2,))


def assert_near(actual, expected, tolerance=1e-5):
    actual = actual.full_tensor() if hasattr(actual, "full_tensor") else actual
    assert actual.shape == expected.shape
    assert relative_error(actual, expected) <= tolerance


class Block(nn.Module):
    def __init__(self, recipe="mxfp8"):
        super().__init__()
        self.up, self.down = nn.Linear(64, 128), nn.Linear(128, 64)
        self.experts = nn.Parameter(varied(3, 64, 64) / 8)
        assert len(convert(self, recipe).converted) == 3

    def forward(self, x):
        return F.grouped_mm(self.down(self.up(x).relu()), self.experts.mT, offs=ends_of([20, 0, len(x) - 20]))


@check(packed=("mxfp8", False), recast=(Recipe(recast_weights=True), False), checkpointed=("mxfp8", True))
def fsdp_with_mixed_precision_and_3_experts(recipe, checkpointed):
    model, batches = Block(recipe), varied(2, 50, 64)
    alone = copy.deepcopy(model).bfloat16()
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    fully_shard(model, mesh=mesh(), mp_policy=policy, reshard_after_forward=True)
    x = batches[dist.get_rank()]
    # When it recomputes, torch 2.11's FSDP does not cast inputs.
    out = checkpoint(model, x.bfloat16(), use_reentrant=False) if checkpointed else model(x)
    out.sum().backward()
    steps = [step(lambda *_, x=x: alone(x.bfloat16()), list(alone.parameters())) for x in batches]
    assert_equal(out.detach(), steps[dist.get_rank()][0])
    for parameter, first, second in zip(model.parameters(), steps[0][1:], steps[1][1:], strict=True):
        assert parameter.grad.dtype == torch.float32
        assert_near(parameter.grad, (first.float() + second.float()) / 2)


@check(whole=(False,), by_layer=(True,))
def fsdp_trains_a_packed_model(by_layer):
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64))
    batches = varied(2, 50, 64)
    mx.convert(model, "nvfp4", "nvfp4", calibration=[batches])
    expected = model(batches[dist.get_rank()])
    convert(model, Recipe(quantization_aware=True))
    alone = copy.deepcopy(model)
    for module in (model[0], model[2], model) if by_layer else (model,):
        fully_shard(module, mesh=mesh(), reshard_after_forward=True)
    out = model(batches[dist.get_rank()])
    out.sum().backward()
    assert_equal(out.detach(), expected.detach())
    (alone(batches).sum() / 2).backward()
    for parameter, whole in zip(model.parameters(), alone.parameters(), strict=True):
        assert_near(parameter.grad, whole.grad)
    with pytest.raises(ValueError, match="is sharded"):
        mx.training.pack(model)


class CountedGather(DefaultAllGather):
    sent = 0

    def __call__(self, output_tensor, input_tensor, *args, **kwargs):
        self.sent += input_tensor.nbytes
        return super().__call__(output_tensor, input_tensor, *args, **kwargs)


class Gated(nn.Module):
    """It has 4 x 8192 weights in layers, and as many in experts."""

    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(*sizes, bias=False) for sizes in ((64, 128), (64, 128), (128, 128)))
        self.experts = nn.Parameter(torch.randn(4, 64, 128) / 8)
        self.sizes = [20, 0, 25, 5]

    def forward(self, x):
        hidden = self.down(F.silu(self.gate(x)) * self.up(x))
        return F.grouped_mm(hidden, self.experts.mT, offs=ends_of(self.sizes))


def sharded_steps(model, recipe, dtype, after_first_step=lambda model: None, **options):
    """The bytes that each of two steps gathers, and the output and gradients of both."""
    model, gather, results = copy.deepcopy(model), CountedGather(), []
    convert(model, recipe, include=["gate", "up", "down", "experts"])
    policy = MixedPrecisionPolicy(dtype, torch.float32)
    fully_shard(model, mesh=mesh(), mp_policy=policy, **{"reshard_after_forward": True} | options)
    model.set_custom_all_gather(gather)
    optimizer, sent = torch.optim.AdamW(model.parameters(), fused=True), []
    for seed in range(2):
        torch.manual_seed(2 * seed + dist.get_rank())
        gather.sent = 0
        out = model(varied(50, 64))
        out.backward(torch.ones_like(out))
        sent.append(gather.sent)
        results += [out.detach(), *(each.grad.full_tensor() for each in model.parameters())]
        optimizer.zero_grad()
        for parameter in model.parameters():  # The same update, whatever the gradients' last bits.
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        optimizer.zero_grad()
        after_first_step(model)
    assert all(type(each.to_local()) is torch.Tensor for each in model.state_dict().values())
    return sent, results


@check(
    bfloat16=({}, torch.bfloat16, {}, 33 / 64),
    float32=({"recast_weights": True}, torch.float32, {}, 33 / 128),
    kept_until_backward=({}, torch.bfloat16, {"reshard_after_forward": False}, 33 / 64),
    mxfp4=({"format": "mxfp4"}, torch.bfloat16, {}, (17 / 64 + 1) / 2),
    nvfp4=({"format": "nvfp4"}, torch.bfloat16, {}, (9 / 32 + 3 / 128 + 1) / 2),
    clipping_rule=({"scale_rule": "floor"}, torch.bfloat16, {}, 1),
    unquantized_product=({"high_precision": "input_gradient"}, torch.bfloat16, {}, 1),
    other_dimension=({}, torch.bfloat16, {"shard_placement_fn": lambda _: Shard(1)}, 1),
)
def fsdp_gathers_fewer_bytes_for_the_same_results(settings, dtype, options, share):
    model = Gated()
    dense_bytes, expected = sharded_steps(model, Recipe(**settings, gather_packed=False), dtype, **options)
    packed_bytes, actual = sharded_steps(model, Recipe(**settings), dtype, **options)
    assert packed_bytes == [share * each for each in dense_bytes]
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert_near(ours, theirs, 1e-3 if index % 5 else 0)


@check()
def fsdp_gathers_uneven_shards_packed():
    model = Gated()
    model.experts = nn.Parameter(torch.randn(3, 63, 128) / 8)
    model.sizes = [20, 0, 30]
    model.gate, model.up, model.down = nn.Linear(64, 127, False), nn.Linear(64, 127, False), nn.Linear(127, 128, False)
    dense_bytes, expected = sharded_steps(model, Recipe(gather_packed=False), torch.bfloat16)
    packed_bytes, actual = sharded_steps(model, Recipe(), torch.bfloat16)
    assert packed_bytes[0] < 0.52 * dense_bytes[0]
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert_near(ours, theirs, 1e-3 if index % 5 else 0)


@check(kept=("mxfp8", False), checkpointed=(Recipe(recast_weights=True, cache_weights=True), True))
def a_fused_mlp_under_fsdp_matches_one_process_and_is_monitored(recipe, checkpointed):
    model, batches = Mlp(bias=True), varied(2, 50, 40)
    convert(model, recipe, strict=True)
    alone = copy.deepcopy(model)
    fully_shard(model, mesh=mesh(), reshard_after_forward=True)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    for _ in range(2):
        x = batches[dist.get_rank()]
        with OperatorCalls() as calls, mx.training.monitor(model) as readings:
            (checkpoint(model, x, use_reentrant=False) if checkpointed else model(x)).sum().backward()
        assert calls.counts["gated_cast"] and calls.counts["dequantize"]
        assert all(0.02 < operands["weight"].error < 0.035 for operands in readings.layers.values())
        for batch in batches:
            (alone(batch).sum() / 2).backward()
        for parameter, whole in zip(model.parameters(), alone.parameters(), strict=True):
            assert_near(parameter.grad, whole.grad)
        optimizer.step()
        optimizer.zero_grad()
        alone.zero_grad()
        alone.load_state_dict({name: each.full_tensor() for name, each in model.state_dict().items()})


@check()
def a_fused_mlp_runs_its_own_code_under_tensor_parallelism():
    model, x = Mlp(), leaf(50, 40)
    model.a, model.b, model.c = nn.Linear(40, 64), nn.Linear(40, 64), nn.Linear(64, 32)
    convert(model, strict=True)
    expected = step(lambda x, *_: model(x), [x, *model.parameters()])
    parallelize_module(model, mesh(), {"a": ColwiseParallel(), "b": ColwiseParallel(), "c": RowwiseParallel()})
    for ours, theirs in zip(step(lambda x, *_: model(x), [x, *model.parameters()]), expected, strict=True):
        assert_near(ours, theirs, 2e-3)


@check()
def fsdp_gathers_true_values_again_after_undo():
    model = Gated()
    dense_bytes, expected = sharded_steps(model, Recipe(gather_packed=False), torch.bfloat16, mx.training.undo)
    packed_bytes, actual = sharded_steps(model, Recipe(), torch.bfloat16, mx.training.undo)
    assert packed_bytes[0] < packed_bytes[1] == dense_bytes[1]
    assert all(map(torch.equal, actual[5:], expected[5:]))


class Stacked(nn.Module):
    """It holds gate and up as one parameter, as torchtitan does."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(64, 64, bias=False)
        self.up = Pair((2, 32, 64))
        self.down = nn.Linear(64, 64, bias=False)
        self.experts = nn.Parameter(torch.randn(2, 2, 32, 64) / 8)

    def forward(self, x):
        return F.grouped_mm(self.down(self.up(self.gate(x))), self.experts.flatten(1, 2).mT, offs=ends_of([20, 30]))


@check(mxfp8=("mxfp8", 33 / 64), nvfp4=("nvfp4", (2 * (9 / 32 + 1 / 32) + 3) / 5))
def fsdp_gathers_stacked_weights_for_the_same_results(format, share):
    model = Stacked()
    dense_bytes, expected = sharded_steps(model, Recipe(format, gather_packed=False), torch.bfloat16)
    packed_bytes, actual = sharded_steps(model, Recipe(format), torch.bfloat16)
    assert packed_bytes == pytest.approx([share * each for each in dense_bytes])
    assert all(map(torch.equal, actual[::5], expected[::5]))


def on_own_experts(x, w):
    return F.grouped_mm(x, w.to_local().mT, offs=ends_of([20, 28]))


def on_gathered_experts(x, w):
    return F.grouped_mm(x, w.full_tensor().mT, offs=ends_of([20, 0, 8, 20]))


def on_distributed_tokens(x, w):
    return torch.bmm(DTensor.from_local(x.view(2, 24, 40), w.device_mesh, [Shard(0)]), w.mT).to_local()


@check(
    own=(on_own_experts, False),
    own_compiled=(on_own_experts, True),
    gathered=(on_gathered_experts, False),
    batched=(on_distributed_tokens, False),
)
def experts_that_are_a_dtensor_are_reached(spelling, compiled):
    module, x = Spelled(spelling, (4, 24, 40)), leaf(48, 40)
    module.experts = nn.Parameter(distribute_tensor(module.experts.detach(), mesh(), [Shard(0)]))
    plain = step(lambda x, _: module(x), [x, module.experts])
    convert(module, strict=True)
    run = runner(module, compiled)
    actual = step(lambda x, _: run(x), [x, module.experts])
    with counted_products() as counted:
        step(lambda x, _: run(x), [x, module.experts])
    assert len(counted) == 3
    assert 0.01 < relative_error(actual[0], plain[0]) < 0.1
    assert_near(actual[1], plain[1], 0.1)
    assert_near(actual[2], plain[2].full_tensor(), 0.1)


@check()
def distributed_checkpoint_loads_into_any_model():
    model, restored, x = Block(), Block(), varied(50, 64)
    fully_shard(model, mesh=mesh())
    model(x).sum().backward()
    torch.optim.AdamW(model.parameters(), fused=True).step()
    dcp.save(model.state_dict(), checkpoint_id="checkpoint")
    dcp.load(restored.state_dict(), checkpoint_id="checkpoint")
    assert_equal(restored(x), model(x))


@check(
    eager=("mxfp8", False),
    compiled=("mxfp8", True),
    fine_tuning=(Recipe("nvfp4", quantization_aware=True), False),
)
def tensor_parallel_matches_one_process(recipe, compiled):
    model, x = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64)), leaf(2, 25, 64)
    grad, plain = varied(2, 25, 64), model(x)
    convert(model, recipe)
    expected = step(lambda x, *_: model(x), [x, *model.parameters()], grad)
    parallelize_module(model, mesh(), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    for ours, theirs in zip(step(lambda x, *_: run(x), [x, *model.parameters()], grad), expected, strict=True):
        assert_near(ours, theirs)
    assert relative_error(expected[0], plain) > 0.01


@check(outputs=(Replicate(), Shard(2)), inputs=(Shard(1), Shard(1)), replicated=(Shard(0), Replicate()))
def experts_sharded_within_match_one_process(x_placement, weight_placement):
    operands, offsets, grad = [leaf(50, 64), leaf(3, 64, 128)], ends_of([20, 0, 30]), varied(50, 128)
    placements = zip(operands, (x_placement, weight_placement), strict=True)
    sharded = [distribute_tensor(each.detach(), mesh(), [place]).requires_grad_() for each, place in placements]
    actual = step(lambda a, b: grouped_mm(a, b, offsets).full_tensor(), sharded, grad)
    for ours, theirs in zip(actual, step(lambda a, b: grouped_mm(a, b, offsets), operands, grad), strict=True):
        assert_near(ours, theirs)


@check()
def sharded_tokens_with_a_replicated_weight():
    operands, grad = [leaf(64, 40), leaf(24, 40), leaf(24)], varied(64, 24)
    placements = zip(operands, (Shard(0), Replicate(), Replicate()), strict=True)
    sharded = [distribute_tensor(each.detach(), mesh(), [place]).requires_grad_() for each, place in placements]
    actual = step(lambda *each: linear(*each).full_tensor(), sharded, grad)
    for ours, theirs in zip(actual, step(linear, operands, grad), strict=True):
        assert_near(ours, theirs)
    with pytest.raises(ValueError, match="dispatch"):
        grouped_mm(varied(8, 8), distribute_tensor(varied(2, 8, 8), mesh(), [Shard(0)]), ends_of([4, 4]))


class LocalExperts(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.weights = nn.Parameter(distribute_tensor(weights, mesh(), [Shard(0)]))

    def forward(self, x, offs):
        return F.grouped_mm(x, self.weights.to_local(), offs=offs)


NEAREST_NVFP4 = Recipe("nvfp4", stochastic_rounding=False)


@check(
    three_experts=(3, 3, (45, 30), "mxfp8", True),
    a_rank_receives_nothing=(3, 2, (45, 30), "mxfp8", True),
    a_rank_sends_nothing=(4, 4, (0, 30), "mxfp8", True),
    a_rank_holds_no_expert=(1, 1, (45, 30), "mxfp8", True),
    nvfp4=(3, 3, (45, 30), NEAREST_NVFP4, False),
    high_precision=(3, 3, (45, 30), Recipe(high_precision="weight_gradient"), False),
)
def expert_parallel_matches_one_process(experts, in_use, counts, recipe, travels_packed):
    x, weights, grad = leaf(sum(counts), 40), leaf(experts, 40, 72), varied(sum(counts), 2, 72)
    choices = torch.randint(in_use, (sum(counts), 2))

    def alone(x, weights):
        order = choices.flatten().argsort(stable=True)
        offsets = choices.flatten().bincount(minlength=experts).cumsum(0, dtype=torch.int32)
        return grouped_mm(x[order // 2], weights, offsets, recipe)[order.argsort()].view(-1, 2, 72)

    def parallel(x, _):
        sent = dispatch(x, choices[mine], experts, recipe=recipe)
        return combine(layer(sent.tokens, sent.offs), sent)

    mine = slice(counts[0], None) if dist.get_rank() else slice(counts[0])
    layer = LocalExperts(weights.detach())
    assert convert(layer, recipe).converted
    assert len(layer.weights.to_local()) == len(local_experts(experts))
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        out, grad_x, grad_weights = step(parallel, [x[mine], layer.weights], grad[mine])
    expected = step(alone, [x, weights], grad)
    assert_near(out, expected[0][mine])
    assert_near(grad_x, expected[1][mine])
    assert_near(grad_weights, expected[2], 1e-4)
    row_bytes = [call.args[1].shape[1] * call.args[1].itemsize for call in spy.call_args_list]
    assert row_bytes == ([66, 288, 99, 160] if travels_packed else [160, 288, 288, 160])


@check()
def one_ranks_bad_choice_raises_on_both():
    with pytest.raises(ValueError, match="1 of the chosen experts are outside 0 to 2"):
        dispatch(varied(2, 8), torch.tensor([0, 2 + dist.get_rank()]), 3)
