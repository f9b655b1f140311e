"""The converter, on torchtitan's own layers, models and trainer. `make test-torchtitan` sets up their environment."""

import copy
import json
import re
from importlib import import_module
from pathlib import Path

import pytest
import torch

pytest.importorskip("torchtitan")

from benchmarks.torchtitan_moe.__main__ import parse, train  # It makes the CPU torchtitan's device, so it comes first.

# isort: split
import torch_remat
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.config.transform import AsyncTensorParallelTransform, LoRATransform
from torchtitan.models.common.linear import GroupedLinear, Linear, RowParallelLinear

import mxtensor as mx
from mxtensor.integrations.torchtitan import MXTensorConverter
from mxtensor.training import Recipe, grouped_mm, linear
from tests.support.numerics import assert_equal, varied
from tests.training.support import PRODUCTS, ends_of, leaf
from tests.training.test_reach import assert_same_step, runner

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
ENDS = ends_of([20, 0, 28])


def model_config(family, flavor="debugmodel", **options):
    flavors = import_module(f"torchtitan.models.{family}.flavors")
    return flavors.build_model_config(flavor, parallelism=ParallelismConfig(), **options)


def convert(config, **options):
    converter = MXTensorConverter.Config(**options).build()
    return converter.convert(config), converter.report


def sine(x):
    torch_remat.recompute_needs_tensor(x)
    return x.sin()


def built(config):
    layer = config.build()
    for parameter in layer.parameters():
        parameter.data = varied(*parameter.shape)
    return layer


@pytest.mark.parametrize(("recipe", "compiled"), [("mxfp8", True), (Recipe("nvfp4", stochastic_rounding=False), False)])
def test_a_layer_makes_the_recipes_three_products(recipe, compiled):
    def dense(x, weight, bias):
        return linear(x, weight.flatten(0, 1), bias.flatten(), recipe).view(48, 2, 24)

    def experts(x, weight):
        return grouped_mm(x, weight.flatten(1, 2).mT, ENDS, recipe).view(48, 2, 24)

    sizes = {"in_features": 40, "out_features": 24, "num_linears": 2}
    layer = built(convert(RowParallelLinear.Config(**sizes, bias=True), recipe=recipe)[0])
    assert isinstance(layer, RowParallelLinear)
    layer(varied(1, 40))  # torchtitan's first call sets up some state, on which the compiler guards.
    assert_same_step(runner(layer, compiled), dense, leaf(48, 40), list(layer.parameters()))
    stack = built(convert(GroupedLinear.Config(**sizes, group_size=3), recipe=recipe)[0])
    assert_same_step(runner(lambda x: stack(x, ENDS), compiled), experts, leaf(48, 40), [stack.weight])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("saved", "products"), [(["*"], 3), ([], 4)])
def test_a_saved_region_is_not_recomputed(saved, products, compiled):
    layer = built(convert(Linear.Config(in_features=40, out_features=24))[0])
    layer.configure_remat_regions(saved)
    run = runner(torch_remat.checkpoint(region_name="block")(lambda x: sine(layer(x))), compiled)
    assert_same_step(run, lambda x, weight: linear(x, weight).sin(), leaf(48, 40), [layer.weight], products)


def test_converting_again_and_undo():
    config, x = convert(Linear.Config(in_features=40, out_features=24))[0], varied(8, 40)
    layer = built(convert(copy.deepcopy(config), recipe="mxfp4")[0])
    assert_equal(layer(x), linear(x, layer.weight, recipe="mxfp4"))
    assert mx.training.undo(layer) == ["weight"]
    assert_equal(layer(x), x @ layer.weight.T)


@pytest.mark.parametrize("name", ["llama3", "deepseek_v3", "gpt_oss", "qwen3 debugmodel_moe", "qwen3_5 debugmodel_moe"])
def test_it_takes_the_weights_that_convert_would(name):
    config = model_config(*name.split(), converters=[MXTensorConverter.Config(strict=True)])
    with torch.device("meta"):
        plain, model = model_config(*name.split()).build(), config.build()
    assert list(model.state_dict()) == list(plain.state_dict())
    assert set(mx.training.undo(model)) == set(mx.training.convert(plain).converted) != set()
    assert '"gradient_format": "mxfp8"' in json.dumps(config.to_dict())


def test_the_documented_example():
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/torchtitan.md").read_text(), re.DOTALL)[1], names)
    assert names["my_config"]().model.layers[1].feed_forward.routed_experts.w2.recipe == Recipe(recast_weights=True)


def test_include_and_exclude():
    report = convert(model_config("llama3"), include=["lm_head", "layers.0"], exclude="*.attention")[1]
    assert set(report.converted) == {"lm_head.weight", *(f"layers.0.feed_forward.{w}.weight" for w in ("w13", "w2"))}
    with pytest.raises(ValueError, match="matches no weight"):
        convert(model_config("llama3"), exclude="atention")


def test_adapters_added_afterwards_stay_unquantized():
    def adapted(x, down, up):
        return linear(x, layer.weight) + 2 * x @ down.T @ up.T

    layer = built(LoRATransform().transform(convert(Linear.Config(in_features=40, out_features=24))[0]))
    assert_same_step(layer, adapted, leaf(48, 40), [layer.lora_a.weight, layer.lora_b.weight], products=2)


ASYNCHRONOUS = AsyncTensorParallelTransform(enable_sequence_parallel=True, disable_inplace_wgrad_accum=True)


@pytest.mark.parametrize(
    ("family", "transform", "words"),
    [
        ("deepseek_v4", None, "without calling its layer"),
        ("llama3", LoRATransform(target_modules=["wo"]), "product of its own"),
        ("llama3", ASYNCHRONOUS, "inside a collective"),
    ],
)
def test_what_is_out_of_reach_is_reported_or_raises(family, transform, words):
    config = transform.transform(model_config(family)) if transform else model_config(family)
    before = config.to_dict()
    with pytest.raises(RuntimeError, match=words):
        convert(config, strict=True)
    assert config.to_dict() == before
    assert any(words in reason for reason in convert(config)[1].skipped.values())


def test_bad_input_is_explained():
    with pytest.raises(ValueError, match="cannot pack"):
        MXTensorConverter.Config(recipe=Recipe(quantization_aware=True)).build()
    with pytest.raises(TypeError, match="built already"):
        convert(torch.nn.Linear(2, 2))
    config = model_config("llama3")
    config.layers[1] = config.layers[0]
    with pytest.raises(ValueError, match="one config"):
        convert(config, exclude="layers.1")
    converted = convert(Linear.Config(in_features=4, out_features=4))[0]
    converted.inplace_wgrad_accum = True
    with pytest.raises(ValueError, match="inplace_wgrad_accum"):
        converted.build()


@pytest.mark.parametrize("options", ["--typecheck", "--tensor-parallel 2 --typecheck", "--compile aot_eager"])
def test_the_trainer_learns_on_two_ranks_with_every_product_quantized(options):
    text = ROOT / "README.md"
    for rank in train(parse([str(text), "--layers", "2", "--steps", "6", "--tokens", "64", *options.split()])):
        eligible = {name for name in rank["sizes"] if name.startswith("layers.") and "router" not in name}
        assert set(rank["rounded"]) == eligible
        is_compiled = "--compile" in options
        recomputed = 0 if is_compiled else 1  # torchtitan's checkpoint makes the experts' first product again.
        assert sum(rank["operators"].get(name, 0) for name in PRODUCTS) == 3 * len(eligible) + recomputed
        assert ("mxtensor::frozen_product" in rank["operators"]) == is_compiled  # Only graphs hold it.
        assert "aten::_grouped_mm" not in rank["operators"]
        assert rank["losses"][-1] < rank["losses"][0] - 2
