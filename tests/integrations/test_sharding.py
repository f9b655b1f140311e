"""Packed weights on two gloo ranks match one process. The ranks start once, and run every check."""

import copy
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import mxtensor as mx
from tests.support.numerics import assert_equal, assert_product, assert_same_bytes, is_packed, varied
from tests.support.spies import OperatorCalls


class Model(nn.Module):
    """Three experts and 41 outputs do not divide by two, and 70 inputs are no whole blocks."""

    def __init__(self, format):
        super().__init__()
        self.up, self.down, self.odd = nn.Linear(70, 128), nn.Linear(128, 64), nn.Linear(64, 41)
        self.experts = nn.Parameter(varied(3, 64, 64) / 8)
        mx.convert(self, format)
        self.inputs_first = nn.Parameter(mx.quantize(varied(64, 64) / 8, format, axis=0), requires_grad=False)

    def forward(self, x):
        hidden = self.down(self.up(x).relu()) @ self.inputs_first
        return self.odd(F.grouped_mm(hidden, self.experts.mT, offs=torch.tensor([2, 2, 6], dtype=torch.int32)))


def assert_matches(sharded, single):
    for _ in range(2):  # The second pass gathers into memory that the first one freed.
        x = torch.randn(6, 70, requires_grad=True)
        twin = x.detach().clone().requires_grad_()
        out, expected = sharded(x), single(twin)
        assert_product(out, expected)
        out.square().sum().backward()
        expected.square().sum().backward()
        assert_product(x.grad, twin.grad)


def check_fsdp(mesh, format):
    from torch.distributed.fsdp import fully_shard

    single = Model(format)
    sharded = copy.deepcopy(single)
    with OperatorCalls() as calls:
        for module in (sharded.up, sharded.odd, sharded):
            fully_shard(module, mesh=mesh)
    assert not calls.counts, "sharding neither decodes nor quantizes"
    assert_matches(sharded, single)
    for name, whole in single.named_parameters():
        if is_packed(whole):
            shard = sharded.get_parameter(name)
            assert is_packed(shard.to_local()) and shard.to_local().nbytes < 0.7 * whole.nbytes
            assert_same_bytes(shard.full_tensor(), whole)


def check_tensor_parallel(mesh, format):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    single = Model(format)
    sharded = parallelize_module(copy.deepcopy(single), mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    assert_matches(sharded, single)
    for layer, shape in ((sharded.up, (64, 70)), (sharded.down, (64, 64))):
        assert is_packed(layer.weight.to_local()) and layer.weight.to_local().shape == shape


def check_distribute(mesh, format):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    for shape, placement, packed in [
        ((3, 8, 64), Shard(0), True),
        ((1, 64), Shard(0), True),
        ((4, 127), Shard(1), True),
        ((4, 40), Shard(1), format == "fp8"),  # The cut falls inside a block, where there are any.
        ((4, 40), Replicate(), True),
    ]:
        q = mx.quantize(varied(*shape), format)
        spread = distribute_tensor(q.clone() if mesh.get_rank() == 0 else torch.empty_like(q), mesh, [placement])
        assert is_packed(spread.to_local()) == packed, (shape, placement)
        assert_equal(spread.full_tensor() + 0, q.dequantize())


def check_shards_that_cut_tiles(mesh, format):
    from torch.distributed.fsdp import fully_shard

    single = nn.Sequential(nn.Linear(70, 300), nn.Linear(300, 41))
    mx.convert(single, format, format)
    sharded = fully_shard(copy.deepcopy(single), mesh=mesh)
    assert_matches(sharded, single)
    assert is_packed(sharded[0].weight.to_local())
    assert_same_bytes(sharded[0].weight.full_tensor(), single[0].weight)


CHECKS = [
    (check, format)
    for check in (check_fsdp, check_tensor_parallel, check_distribute)
    for format in ("mxfp6_e2m3", "nvfp4", "fp8")
]
CHECKS.append((check_shards_that_cut_tiles, "fp8_block"))


def run_rank(rank, folder):
    from torch.distributed.device_mesh import init_device_mesh

    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=60), 2, rank)
    mesh = init_device_mesh("cpu", (2,))
    for index, (check, format) in enumerate(CHECKS):
        torch.manual_seed(0)
        try:
            check(mesh, format)
            (folder / f"{index}-{rank}").write_text("passed")
        except Exception:
            (folder / f"{index}-{rank}").write_text(traceback.format_exc())
            return
    dist.destroy_process_group()


def test_two_ranks_match_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if torch.backends.mps.is_built() else "lo")
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    for index, (check, format) in enumerate(CHECKS):
        outcomes = [(tmp_path / f"{index}-{rank}").read_text() for rank in range(2)]
        if outcomes != ["passed"] * 2:
            pytest.fail("\n".join([f"{check.__name__}, {format}", *outcomes]))
