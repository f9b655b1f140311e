"""Every architecture that can be shrunk converts with the defaults, and comes back from each kind of checkpoint."""

import warnings

import pytest
import torch

import mxtensor as mx
from tests.support.architectures import inputs_for, listed, tiny
from tests.support.models import dense_twin
from tests.support.numerics import is_packed

pytestmark = pytest.mark.slow

# The errors that an architecture is known to raise.
REFUSED = {"shieldgemma2": "the result would not load, so nothing was written"}


def distance(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


def packed_names(model):
    return {name for name, parameter in model.named_parameters() if is_packed(parameter)}


def assert_same_model(found, wanted):
    assert type(found) is type(wanted)
    assert packed_names(found) == packed_names(wanted)
    tensors = found.state_dict()
    for name, tensor in wanted.state_dict().items():
        pair = [each.dequantize() if is_packed(each) else each for each in (tensors[name], tensor)]
        # compressed-tensors stores the reciprocal of a global scale, which may move it by a step.
        torch.testing.assert_close(*pair, rtol=3e-7 if is_packed(tensor) else 0, atol=0, msg=name)


@torch.no_grad()
def check(task, kind, folder):
    model = tiny(task, kind)
    # Zeros would hide the layers behind them, and any mix-up of equal tensors. Loaders may recompute a table's.
    tables = {id(each.weight) for each in model.modules() if isinstance(each, torch.nn.Embedding)}
    for parameter in (each for each in model.parameters() if id(each) not in tables):
        parameter += 0.02 * torch.randn_like(parameter)
    inputs = inputs_for(model)

    def run(each):
        torch.manual_seed(0)
        return each(**inputs)[0]

    original = run(model)
    model.save_pretrained(folder / "dense")
    report = mx.convert(model, "nvfp4")
    assert report.converted and packed_names(model) == set(report.converted)
    wanted = run(dense_twin(model))
    # It would not do to be as close as the unquantized model is.
    tolerance = min(distance(original, wanted) / 20, 1e-3)
    assert distance(run(model), wanted) < tolerance

    mx.save(model, folder / "saved")
    mx.quantize_checkpoint(folder / "dense", folder / "streamed", "nvfp4")
    model.save_pretrained(folder / "pretrained")
    ways = {
        "save": lambda: mx.load(folder / "saved"),
        "quantize_checkpoint": lambda: mx.load(folder / "streamed"),
        "save_pretrained": lambda: type(model).from_pretrained(folder / "pretrained"),
    }
    for way, load in ways.items():
        loaded = load()
        assert_same_model(loaded, model)
        assert distance(run(loaded), wanted) < tolerance, way


@pytest.mark.parametrize(("task", "kind"), listed(), ids=[kind for _, kind in listed()])
def test_the_defaults_convert_and_store_it(task, kind, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        if kind not in REFUSED:
            check(task, kind, tmp_path)
            return
        with pytest.raises(ValueError, match=REFUSED[kind]):
            check(task, kind, tmp_path)
