"""Single tokens that join the calibration data, so that the first position is fitted for any token."""

import pytest
import torch

from mxtensor._quantization.calibration import calibrate, smoothing
from mxtensor._quantization.calibration.openers import openers
from mxtensor._quantization.calibration.running import calls_of
from tests.calibration.test_gptq import converted, error_of, mlp
from tests.support.models import tiny_model


def opening_tokens(model, batches):
    return [call.kwargs["input_ids"].tolist() for call in openers(model, calls_of(batches, "cpu"))]


def test_they_are_the_commonest_tokens_outside_padding():
    ids = torch.tensor([[0] * 20 + [5] + [7] * 3, [6] + [9] * 18 + [8] * 5])
    assert opening_tokens(tiny_model("llama"), [{"input_ids": ids, "attention_mask": ids != 0}]) == [[[9], [8], [7]]]


def test_their_batches_are_no_larger_than_the_datas():
    batches = list(torch.arange(128).view(32, 1, 4))
    assert list(map(len, opening_tokens(tiny_model("llama"), batches))) == [4] * 4


def test_there_are_none_where_the_first_token_is_fixed_or_the_input_is_not_a_prompt():
    ids = torch.arange(64).view(4, 16)
    llama = tiny_model("llama")
    assert opening_tokens(llama, [ids])
    assert not opening_tokens(llama, [ids.index_fill(1, torch.tensor(0), 1)])
    assert not opening_tokens(llama, [{"input_ids": ids, "pixel_values": torch.ones(4, 3)}])
    assert not opening_tokens(tiny_model("bert"), [ids])
    assert not opening_tokens(mlp(), [torch.randn(64, 70)])


def test_gptq_loses_less_at_the_first_position_with_them(monkeypatch):
    model = tiny_model("llama")
    batches = [torch.randint(32, (4, 64))]
    firsts = torch.arange(32)[:, None]
    with_them, _ = converted(model, "mxfp4", calibration=batches)
    monkeypatch.setattr(calibrate, "openers", lambda model, batches: [])
    without, _ = converted(model, "mxfp4", calibration=batches)
    assert error_of(with_them, model, firsts) < 0.85 * error_of(without, model, firsts)


@pytest.mark.parametrize("sizes", [[(1, 512)] * 30, [(64, 512)], [(1, 8)]])
def test_smoothing_samples_both_them_and_the_data(sizes):
    masks = [torch.ones(size, dtype=torch.bool) for size in [*sizes, (256, 1)]]
    assert {0, len(sizes)} <= set(smoothing._sample(masks))
