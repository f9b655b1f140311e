"""timm's models, which are plain modules."""

import pytest
import torch

import mxtensor as mx
from tests.checkpoint.support import assert_same_weights
from tests.support.models import dense_twin
from tests.support.numerics import assert_equal, is_packed, relative_error

pytestmark = pytest.mark.slow
SMALL = {"img_size": 32, "embed_dim": 64, "depth": 2, "num_heads": 2}
MODELS = {
    "vit_tiny_patch16_224": SMALL,
    "deit_tiny_distilled_patch16_224": SMALL,
    "eva02_tiny_patch14_224": SMALL | {"img_size": 28},  # It calls F.linear on a layer's weight.
    "beit_base_patch16_224": SMALL,
    "swinv2_tiny_window8_256": {"img_size": 32, "embed_dim": 32, "depths": (1, 1), "num_heads": (2, 2)},
    "convnext_tiny": {"depths": (1, 1, 1, 1), "dims": (32, 32, 64, 64), "ls_init_value": 1.0},
    "mixer_s16_224": {"img_size": 32},
}


@pytest.fixture(scope="module")
def timm():
    return pytest.importorskip("timm")


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_model_converts_saves_and_loads(name, timm, out):
    def build():
        model = timm.create_model(name, num_classes=10, **MODELS[name]).eval()
        for parameter in model.parameters():  # Some layers start at zero, and would hide the rest.
            parameter += 0.05 * torch.randn_like(parameter)
        return model

    model = build()
    x = torch.randn(2, 3, *[MODELS[name].get("img_size", 32)] * 2)
    dense = model(x)
    report = mx.convert(model, "nvfp4")
    assert report.bytes_after < 0.7 * report.bytes_before
    heads = model.get_classifier()
    assert not any(is_packed(head.weight) for head in (heads if isinstance(heads, tuple) else [heads]))
    assert relative_error(model(x), dense_twin(model)(x)) < relative_error(model(x), dense) / 100
    mx.save(model, out, "mxtensor")
    again = mx.load(out, model=build())
    assert_same_weights(again, model)
    assert_equal(again(x), model(x))


def test_a_timm_model_inside_transformers(timm, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.TimmWrapperConfig(architecture="vit_tiny_patch16_224", model_args=SMALL, num_labels=10)
    model = transformers.TimmWrapperForImageClassification(config).eval()
    model.save_pretrained(tmp_path / "dense")
    mx.convert(model, "nvfp4")
    model.save_pretrained(tmp_path / "saved")
    mx.quantize_checkpoint(tmp_path / "dense", tmp_path / "streamed", "nvfp4", "mxtensor")
    for folder in (tmp_path / "saved", tmp_path / "streamed"):
        assert_same_weights(type(model).from_pretrained(folder), model)
        assert_same_weights(mx.load(folder), model)
