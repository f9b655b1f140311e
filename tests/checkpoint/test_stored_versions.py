"""Files that a release wrote must load for ever. Never rewrite a fixture; add one."""

from pathlib import Path

import pytest
import torch
from torch import nn

import mxtensor as mx
from mxtensor._checkpoint.schemes.native import VERSION
from tests.checkpoint import released
from tests.support.numerics import FORMATS, assert_equal, is_packed

FIXTURES = Path(__file__).parent / "fixtures"


def exact_values(*shape):
    """Values that every format holds exactly, whose range changes from row to row."""
    steps = torch.tensor([6, 0.5, -1, 1.5, -2, 3, -4, 0, 1, -6, 2])[torch.arange(shape[-1]) % 11]
    return steps * torch.arange(torch.Size(shape[:-1]).numel()).sub(2.0).exp2().view(*shape[:-1], 1)


def expected_values():
    weights = {format: exact_values(3, 43) for format in FORMATS}
    return weights | {"experts": exact_values(2, 3, 32).mT * 0.25, "dense": exact_values(5)}


def test_version_1():
    expected = expected_values()
    model = nn.ParameterDict({name: nn.Parameter(torch.empty(values.shape)) for name, values in expected.items()})
    mx.load(FIXTURES / "version-1.safetensors", model=model)
    for name, values in expected.items():
        assert_equal(model[name].detach() + 0, values)
    assert [model[format].format for format in FORMATS] == FORMATS
    assert model["mxfp4"].activations == "mxfp8"
    experts = model["experts"]
    assert (experts.format, experts.axis, experts.activations) == ("nvfp4", 1, "nvfp4")
    assert experts.global_scale.flatten().tolist() == [0.25, 0.5]
    assert experts._input_scale.amax((1, 2)).tolist() == [0.125, 2.0]


def test_every_version_has_a_fixture():
    assert all((FIXTURES / f"version-{version}.safetensors").exists() for version in range(1, VERSION + 1))


def test_version_1_is_written_the_same_way(out):
    fixture = FIXTURES / "version-1.safetensors"
    model = nn.ParameterDict({name: nn.Parameter(values) for name, values in expected_values().items()})
    mx.save(mx.load(fixture, model=model), out, "mxtensor")
    assert (out / "model.safetensors").read_bytes() == fixture.read_bytes()


def assert_holds_the_released_values(model, release):
    expected = released.dense_model(release.model_type)
    assert type(model) is type(expected) and model.state_dict().keys() == expected.state_dict().keys()
    for name, values in expected.state_dict().items():
        assert_equal(model.state_dict()[name] + 0, values)
    packed = {name: weight for name, weight in model.named_parameters() if is_packed(weight)}
    converted = mx.convert(expected, release.formats, release.activations).converted
    assert {name: (q.format, q.activations) for name, q in packed.items()} == {
        name: (weight.format, weight.activations) for name, weight in converted.items()
    }
    if release.activations == "nvfp4":
        assert all((q._input_scale == released.INPUT_SCALE).all() for q in packed.values())


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", released.RELEASED)
def test_each_layout_of_the_first_release_loads_whole_and_converts(name, out):
    pytest.importorskip("transformers")
    folder, release = FIXTURES / "release-0.1.0" / name, released.RELEASED[name]
    assert_holds_the_released_values(mx.load(folder), release)
    mx.quantize_checkpoint(folder, out, to=release.layout)
    assert_holds_the_released_values(mx.load(out), release)
