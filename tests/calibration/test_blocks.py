"""The loop over blocks, in memory: its steps, and what it holds at a time."""

import copy
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import mxtensor as mx
from mxtensor._quantization import convert
from mxtensor._quantization.calibration import statistics
from mxtensor._quantization.calibration.block import Steps
from mxtensor._quantization.calibration.shelf import Shelf
from mxtensor._quantization.plan import Request, plan
from tests.calibration.test_gptq import Routed, assert_same_weights, converted, low_rank, tokens
from tests.support.models import dense_twin, tiny_model
from tests.support.numerics import assert_equal


def rescale(layer):
    """Moves powers of two from a Llama block's second norm into its readers, which changes no output by a bit."""
    factors = 2.0 ** (torch.arange(layer.post_attention_layernorm.weight.numel()) % 3)
    layer.post_attention_layernorm.weight.data /= factors
    for name, parameter in layer.mlp.named_parameters():
        if "down" not in name:
            parameter.data *= factors


def transformed(model, method, batches, transform=lambda block: rescale(block.module)):
    planned = plan(model, Request("nvfp4", "nvfp4", exclude="*.up_proj", method=method))
    return convert.carry_out(model, planned, batches, steps=Steps([transform]))


@pytest.mark.parametrize("method", ["gptq", "rtn"])
def test_a_transform_gives_what_changing_the_model_first_gives(method):
    model, batches = tiny_model("llama"), tokens(1)
    expected = copy.deepcopy(model)
    for layer in expected.model.layers:
        rescale(layer)
    mx.convert(expected, "nvfp4", "nvfp4", exclude="*.up_proj", method=method, calibration=batches)
    transformed(model, method, batches)
    assert_same_weights(model, expected)
    assert model.model.layers[1].post_attention_layernorm.weight.requires_grad


@pytest.mark.parametrize("failing", ["transform", "installation"])
def test_a_failure_leaves_a_transformed_model_as_it_was(failing, monkeypatch):
    model = tiny_model("llama")
    before, values, install = list(model.parameters()), copy.deepcopy(model), convert._install

    def transform(block):
        rescale(block.module)
        if failing == "transform" and block.name == "model.layers.1":
            raise KeyboardInterrupt

    def install_some(job, packer):
        if ".1." in job.name:
            raise KeyboardInterrupt
        return install(job, packer)

    monkeypatch.setattr(convert, "_install", install_some)
    with pytest.raises(KeyboardInterrupt):
        transformed(model, "rtn", tokens(1), transform)
    assert all(a is b for a, b in zip(model.parameters(), before, strict=True))
    assert_same_weights(model, values)


def test_a_watcher_sees_each_finished_layer_run_once_a_batch():
    model, batches, seen = tiny_model("llama"), tokens(1), []
    layer = model.model.layers[1].mlp.act_fn

    class Watcher:
        @contextmanager
        def watching(self, mask):
            with layer.register_forward_hook(lambda module, inputs, output: seen.append(output)):
                yield

    convert.carry_out(model, plan(model, Request("nvfp4", method="gptq")), batches, steps=Steps(watchers=[Watcher()]))
    twin = dense_twin(model)
    layer = twin.model.layers[1].mlp.act_fn
    with Watcher().watching(None), torch.no_grad():
        twin(batches[0])
    assert len(seen) == 2
    torch.testing.assert_close(*seen, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("stacked", [True, False])
def test_experts_beyond_the_budget_give_the_same_bytes_one_at_a_time(stacked, monkeypatch):
    original, batches, sizes = Routed(stacked), low_rank(2), []
    expected, _ = converted(original, "nvfp4", calibration=batches)
    hessians = statistics.Statistics.hessians

    def measured(self, matrices):
        sizes.append(len(self._upper) + len(matrices))
        return hessians(self, matrices)

    monkeypatch.setattr(statistics, "EXPERT_BYTES", 70 * 70 * 4)
    monkeypatch.setattr(statistics.Statistics, "hessians", measured)
    assert_same_weights(converted(original, "nvfp4", calibration=batches)[0], expected)
    assert sizes == [1, 1]


def test_a_shelf_spills_what_does_not_fit_and_frees_what_is_dropped(tmp_path):
    shelf, tensors = Shelf(tmp_path, room=4 * 60), [torch.randn(6, 10).T for _ in range(3)]
    shelved = [shelf.put(tensor) for tensor in tensors]
    assert len(list(tmp_path.iterdir())) == 2
    for found, tensor in zip((each.get() for each in shelved), tensors, strict=True):
        assert_equal(found, tensor)
        assert found.stride() == tensor.stride()
    shelved.clear()
    part = shelf.put(nn.Parameter(torch.randn(100, 10))[:6])  # The rest of its storage does not count.
    assert not list(tmp_path.iterdir()) and part.get().shape == (6, 10)
