"""Conversion, calibration and training find the same weights and the same products."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mxtensor as mx
from mxtensor._model.weights import Role, find_weights
from mxtensor._quantization.calibration.observer import Observer
from tests.support.models import tiny_model
from tests.support.numerics import assert_equal, varied
from tests.training.support import ends_of
from tests.training.test_convert import SPELLINGS, Mine, Spelled


def sightings(module, *arguments):
    seen = []
    with torch.no_grad(), Observer(find_weights(module), seen.append):
        module(*arguments)
    return seen


# "linear" and "left bmm" multiply copies in another order, which only training follows.
@pytest.mark.parametrize("spelling", [*(name for name in SPELLINGS if name not in ("linear", "left bmm")), "einsum"])
def test_calibration_sees_the_inputs_of_each_spelling(spelling):
    module = Spelled(SPELLINGS.get(spelling, lambda x, w: torch.einsum("ti,io->to", x, w[0])))
    module.is_transposed = True
    x = varied(48, 40)
    (seen,) = sightings(module, x)
    assert seen.name == "experts" and list(seen.inputs) == [0]
    assert_equal(seen.inputs[0], x)


def test_a_product_across_the_input_axis_is_not_seen():
    module = Spelled(lambda x, w: F.linear(x, w[0]))
    module.is_transposed = True
    assert not sightings(module, varied(48, 40))


def test_a_stack_that_meets_grouped_mm_holds_experts_for_every_use():
    model, x, ends = Mine(), varied(50, 64), ends_of([20, 0, 30])
    stack = sightings(model, x, ends)[1]
    assert stack.name == "w" and {expert: len(rows) for expert, rows in stack.inputs.items()} == {0: 20, 2: 30}
    trained = mx.training.convert(model, mx.training.Recipe("mxfp4", quantization_aware=True))
    expected = model(x, ends)
    assert list(mx.convert(model, "mxfp4").converted) == list(trained.converted) == ["w", "before.weight"]
    assert_equal(model(x, ends), expected)


def test_a_table_that_a_transformers_model_holds_is_not_taken_for_experts():
    model = tiny_model("llama")
    model.positions = nn.Parameter(torch.zeros(1, 8, 64))
    assert {weight.name: weight.role for weight in find_weights(model)}["positions"] is Role.UNKNOWN
