"""Every way to pack a model gives the bytes that `convert` gives."""

import copy
import warnings

import pytest
import torch
from torch import nn

import mxtensor as mx
from mxtensor._checkpoint import entries
from mxtensor._checkpoint.schemes import writable_layout
from tests.checkpoint.support import MODELS, TOKENS, assert_same_weights, dense_model, write_folder
from tests.support.models import save_with_tokenizer
from tests.support.numerics import assert_equal, is_packed, relative_error, varied

transformers = pytest.importorskip("transformers")
torchao = pytest.importorskip("torchao.quantization")
from mxtensor.integrations.torchao import MXTensorConfig as TorchaoConfig  # noqa: E402
from mxtensor.integrations.transformers import MXTensorConfig  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*own loader cannot read", "error:.*different global scales")

FORMATS = ["nvfp4", "mxfp4", "fp8", "fp8_tensor", "fp8_block"]
# GPT-2 has Conv1D layers, Llama the layers that servers fuse, and Phi-3 stores those as one. Mixtral's files hold each
# expert's layers apart, which the model stacks. Sizes over 128 give several tiles, the last of them short.
SIZES = {"num_hidden_layers": 1, "intermediate_size": 160}
KINDS = {
    "gpt2": {**MODELS["gpt2"], "n_layer": 1},
    "llama": MODELS["llama"] | SIZES,
    "phi3": MODELS["llama"] | SIZES | {"pad_token_id": 0},
    "mixtral": MODELS["mixtral"] | SIZES,
}
LONE_LAYERS = {"gpt2": "transformer.h.0.mlp.c_fc"} | dict.fromkeys(
    ("llama", "phi3", "mixtral"), "model.layers.0.self_attn.o_proj"
)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Gives a dense model, which is the caller's own, and its folder."""
    root, models = tmp_path_factory.mktemp("originals"), {}

    def get(kind):
        if kind not in models:
            with pytest.MonkeyPatch.context() as patch:
                patch.setitem(MODELS, kind, KINDS[kind])
                models[kind] = dense_model(kind)
            for name, parameter in models[kind].named_parameters():
                parameter.data *= 1.5 if ".up_proj" in name else 1  # By chance it has the gate's maximum.
            save_with_tokenizer(models[kind], root / kind)
        return copy.deepcopy(models[kind]), root / kind

    return get


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(entries, "PIECE_VALUES", 3000)


def layouts_for(format):
    foreign = [name for name in ("compressed-tensors", "modelopt") if format in writable_layout(name).formats]
    return ["mxtensor", *foreign]


def assert_loads_as(folder, expected, layout="mxtensor"):
    assert_same_weights(mx.load(folder), expected, global_scale_steps=layout == "compressed-tensors")


def packed_by_torchao(layer, *arguments):
    holder = nn.Sequential(layer)
    torchao.quantize_(holder, TorchaoConfig(*arguments), lambda module, name: module is layer)
    return layer


QUICK = {
    "gpt2": ["mxfp4", "fp8"],
    "llama": ["nvfp4", "fp8_tensor"],
    "phi3": ["nvfp4"],
    "mixtral": ["nvfp4", "fp8_block"],
}


@pytest.mark.parametrize(
    ("kind", "format"),
    [pytest.param(k, f, marks=() if f in QUICK[k] else pytest.mark.slow) for k in KINDS for f in FORMATS],
)
def test_every_path_gives_the_same_bytes(kind, format, original, tmp_path):
    expected, folder = original(kind)
    lone = copy.deepcopy(expected.get_submodule(LONE_LAYERS[kind]))
    report = mx.convert(expected, format)
    assert len(report.converted) >= 4

    # Mixtral's up layers start inside a tile here, which only our layout can hold.
    for layout in ["mxtensor"] if (kind, format) == ("mixtral", "fp8_block") else layouts_for(format):
        streamed = mx.quantize_checkpoint(folder, tmp_path / layout, format, layout, shard_size="20kB")
        assert_loads_as(tmp_path / layout, expected, layout)
        assert {w.method for w in streamed.converted.values()} == {w.method for w in report.converted.values()}
        assert not any("global scales" in note for note in streamed.notes)
    mx.save(expected, tmp_path / "saved", "mxtensor")
    assert_loads_as(tmp_path / "saved", expected)
    assert_same_weights(type(expected).from_pretrained(folder, quantization_config=MXTensorConfig(format)), expected)
    assert_same_weights(packed_by_torchao(lone, format), expected.get_submodule(LONE_LAYERS[kind]))

    (calibrated, _), options = original(kind), {"activations": format, "calibration": [TOKENS]}
    assert "gptq" in {w.method for w in mx.convert(calibrated, format, **options).converted.values()}
    mx.quantize_checkpoint(folder, tmp_path / "gptq", format, "mxtensor", **options)
    assert_loads_as(tmp_path / "gptq", calibrated)
    assert not torch.equal(calibrated.get_submodule(LONE_LAYERS[kind]).weight.dequantize(), lone.weight.dequantize())


CHOICES = {
    "another method": {"format": "nvfp4", "method": "rtn"},
    "searching where some formats cannot": {"format": {"*.mlp": "fp8", "*": "mxfp4"}, "method": "search"},
    "a set of mixed formats": {"format": {"*.q_proj": "fp8_tensor", "*.up_proj": None, "*": "nvfp4"}},
    "activations by pattern": {"format": "nvfp4", "activations": {"*.mlp": "nvfp4", "*.o_proj": "fp8"}},
    "a tie, named by its second use": {"format": {"lm_head": "fp8_block", "*.mlp": "nvfp4"}, "include": "*"},
    "part of a set": {"format": "fp8_tensor", "exclude": "*.k_proj"},
}


@pytest.mark.parametrize("choices", CHOICES.values(), ids=CHOICES)
def test_every_path_reads_the_choices_alike(choices, original, out):
    expected, folder = original("llama")
    mx.convert(expected, **choices)
    mx.quantize_checkpoint(folder, out, to="mxtensor", **choices)
    assert_loads_as(out, expected)
    config = MXTensorConfig(**choices)
    assert_same_weights(type(expected).from_pretrained(folder, quantization_config=config), expected)
    dense = original("llama")[0]
    options = {"config": dense.config, "state_dict": dense.state_dict(), "quantization_config": config}
    assert_same_weights(type(expected).from_pretrained(None, **options), expected)


def attention(**ranges):
    torch.manual_seed(0)
    layers = {f"{name}_proj": nn.Linear(64, 32, bias=False) for name in "qkv"}
    for name, factor in ranges.items():
        layers[f"{name}_proj"].weight.data *= factor
    return nn.ModuleDict(layers)


def stacks():
    torch.manual_seed(0)
    experts = nn.Module()
    experts.w1, experts.w3 = nn.Parameter(varied(3, 130, 64)), nn.Parameter(5 * varied(3, 130, 64))
    return nn.ModuleDict({"experts": experts})


@pytest.mark.parametrize("format", FORMATS)
def test_stacks_share_expert_by_expert(format, tmp_path, out):
    expected = stacks()
    mx.quantize_checkpoint(write_folder(tmp_path / "in", expected.state_dict()), out, format, "mxtensor")
    mx.convert(expected, format)
    assert_same_weights(mx.load(out, model=stacks()), expected)
    if format in ("nvfp4", "fp8_tensor"):
        assert_equal(expected.experts.w1._global_scale, expected.experts.w3._global_scale)
        assert len(expected.experts.w1._global_scale.unique()) == 3


@pytest.mark.parametrize("earlier_range", [0, 0.01, 100])
@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor"])
def test_a_packed_neighbour_keeps_its_values(format, earlier_range, tmp_path, out):
    model = attention(k=earlier_range)
    dense = model.q_proj.weight.detach().clone()
    mx.convert(model, format, include="k_proj")
    earlier = model.k_proj.weight.dequantize()
    mx.save(model, tmp_path / "in", "mxtensor")
    mx.quantize_checkpoint(tmp_path / "in", out, format, "mxtensor", include="*")
    mx.convert(model, format)
    assert_same_weights(mx.load(out, model=attention()), model)
    assert_equal(model.k_proj.weight.dequantize(), earlier)
    assert relative_error(model.q_proj.weight.dequantize(), dense) < (0.1 if format == "nvfp4" else 0.03)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor", "fp8_block"])
def test_no_path_packs_a_weight_that_is_not_finite(format, value, tmp_path, out):
    model = attention(k=100)
    model.k_proj.weight.data[3, 5] = value
    source = write_folder(tmp_path / "in", model.state_dict())
    assert "NaN" in mx.convert(model, format).skipped["k_proj.weight"]
    with pytest.warns(UserWarning, match="NaN"):
        assert not is_packed(packed_by_torchao(model.k_proj, format).weight)
    with pytest.raises(ValueError, match=r"k_proj\.weight holds NaN .* exclude"):
        mx.quantize_checkpoint(source, out, format, "mxtensor")
    mx.quantize_checkpoint(source, out, format, "mxtensor", exclude="k_proj")
    streamed = mx.load(out, model=attention())
    assert_same_weights(streamed.q_proj, model.q_proj)  # Its neighbour's range counts for nothing.


def test_from_pretrained_names_a_weight_that_is_not_finite(original, tmp_path):
    model, _ = original("llama")
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = torch.nan
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"up_proj\.weight holds NaN"):
        type(model).from_pretrained(tmp_path, quantization_config=MXTensorConfig("nvfp4"))


def test_a_weight_whose_sum_overflows_is_packed():
    layer = nn.Linear(64, 32, dtype=torch.float16)
    layer.weight.data.fill_(1000)
    assert list(mx.convert(layer, "mxfp8").converted) == ["weight"]


@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor", "fp8"])
def test_an_export_says_when_fused_layers_share_no_scale(format, original, tmp_path):
    from mxtensor._checkpoint.pretrained import attach_quantizer

    model, _ = original("llama")
    torchao.quantize_(model.model.layers, TorchaoConfig(format))
    attach_quantizer(model)
    said = {}
    for name, export in {
        **{layout: lambda path, to=layout: mx.save(model, path, to) for layout in layouts_for(format)},
        "save_pretrained": model.save_pretrained,
    }.items():
        with warnings.catch_warnings(record=True, action="always") as caught:
            export(tmp_path / name)
        said[name] = [str(warning.message) for warning in caught]
    said["streamed"] = mx.quantize_checkpoint(tmp_path / "mxtensor", tmp_path / "again", to="mxtensor").notes
    for notes in said.values():
        # Attention and the MLP. With a scale a row there is nothing to share.
        assert sum("different global scales" in note for note in notes) == (0 if format == "fp8" else 2)
