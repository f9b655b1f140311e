"""`linear` and `grouped_mm` take the arguments of torch's functions, and follow autocast onto tensor cores."""

import inspect

import pytest
import torch
import torch.nn.functional as F

import mxtensor as mx
from mxtensor.training import convert, grouped_mm, linear
from tests.support.models import tiny_model
from tests.support.numerics import assert_equal, assert_product, relative_error, varied
from tests.support.vendor_stand_in import standing_in
from tests.training.support import ends_of, leaf, rounded, step

ENDS = ends_of([20, 12])


def test_operands_go_by_either_name():
    x, experts, bias = varied(32, 40), varied(2, 40, 24), varied(24)
    assert_equal(linear(input=x, weight=experts[0].T, bias=bias), linear(x=x, weight=experts[0].T, bias=bias))
    assert_equal(grouped_mm(mat_a=x, mat_b=experts, offs=ENDS, bias=None), grouped_mm(a=x, b=experts, offs=ENDS))
    assert set(inspect.signature(F.grouped_mm).parameters) < set(inspect.signature(grouped_mm).parameters)
    with pytest.raises(TypeError, match="x or input must be given once, not 2 times"):
        linear(x, experts[0].T, input=x)
    with pytest.raises(TypeError, match="b or mat_b must be given once, not 0 times"):
        grouped_mm(x, offs=ENDS)


def test_a_grouped_product_takes_a_bias_and_a_wider_result():
    x, experts, bias = varied(32, 40, dtype=torch.bfloat16), varied(1, 40, 24, dtype=torch.bfloat16), varied(24)
    expected = rounded(x, 1) @ rounded(experts[0], 0)
    options = {"offs": ends_of([32]), "out_dtype": torch.float32}
    for out in (grouped_mm(x, experts, bias=bias, **options) - bias, grouped_mm(experts.mT, x.T, **options).T):
        assert out.dtype == torch.float32 and relative_error(out, expected) < 1e-5
    narrow = grouped_mm(x.float(), experts, ends_of([32]), out_dtype=torch.bfloat16)
    assert narrow.dtype == torch.bfloat16
    assert_product(narrow, expected)
    with pytest.raises(RuntimeError, match="expanded size"):
        grouped_mm(x, experts, ends_of([32]), bias=varied(5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_float32_experts_under_autocast_run_on_blackwells_tensor_cores(dtype):
    operands, offsets = [leaf(64, 128, dtype=dtype), leaf(2, 128, 128)], ends_of([40, 24])
    expected = step(lambda a, b: grouped_mm(a.bfloat16(), b, offsets).to(dtype), operands)
    mixed = torch.autocast("cpu", torch.bfloat16)(lambda a, b: grouped_mm(a, b, offsets))
    with standing_in("sm_100") as calls, mx.use_backends("vendor", "reference"):
        step(mixed, operands)
        calls.clear()  # The first step checks each kernel too.
        actual = step(mixed, operands)
    assert [call.name for call in calls] == ["_scaled_grouped_mm"] * 3
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == theirs.dtype and relative_error(ours, theirs) < 4e-3


@pytest.mark.slow
def test_every_product_of_a_mixed_precision_transformer_runs_on_blackwells_tensor_cores():
    model, tokens = tiny_model("mixtral", experts_implementation="grouped_mm"), torch.randint(128, (2, 64))
    report = convert(model)
    with standing_in("sm_100") as calls, mx.use_backends("vendor", "reference"):
        for _ in range(2):
            calls.clear()
            with torch.autocast("cpu", torch.bfloat16):  # As Trainer(bf16=True) has it, around float32 weights.
                loss = model(tokens, labels=tokens).loss
            loss.backward()
    assert len(calls) == 3 * len(report.converted)
    assert (
        sum(call.name == "_scaled_grouped_mm" for call in calls)
        == 3 * sum("experts" in name for name in report.converted)
        > 0
    )
    assert {parameter.grad.dtype for parameter in model.parameters()} == {torch.float32}
