"""mlx-lm's folders."""

import json

import pytest
import torch

import mxtensor as mx
from mxtensor._cli import main
from tests.checkpoint.makers import BLOCKS, assert_holds, linears, random_codes
from tests.checkpoint.support import dense_model, raw_tensors, write_folder
from tests.support.numerics import is_packed


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def scheme(mode):
    return {"mode": mode, "bits": 8 if mode == "mxfp8" else 4, "group_size": BLOCKS[mode]}


def layer(module, codes):
    return {f"{module}.weight": codes.data.view(torch.uint32), f"{module}.scales": codes.scale}


def affine_layer(module, bits):
    """One group of 64 a row, as a little-endian stream of bits."""
    codes = torch.randint(2**bits, (4, 64))
    streams = [sum(code << bits * place for place, code in enumerate(row)) for row in codes.tolist()]
    data = torch.tensor([list(stream.to_bytes(8 * bits, "little")) for stream in streams], dtype=torch.uint8)
    scales = torch.tensor([[0.5], [0.25], [-1], [2]])
    tensors = {f"{module}.weight": data.view(torch.uint32), f"{module}.scales": scales, f"{module}.biases": scales - 3}
    return tensors, codes * scales + scales - 3


def folder_of(path, tensors, settings, **config):
    return write_folder(path, tensors, {"dtype": "float32", **config, "quantization": settings}, {"format": "mlx"})


@pytest.mark.parametrize(("bits", "quantizes_inputs"), [(3, False), (5, False), (8, True)])
def test_each_layer_has_its_own_mode(bits, quantizes_inputs, tmp_path):
    modes = ["mxfp4", "nvfp4", "mxfp8"]
    codes = [random_codes(mode, 4, 64) for mode in modes]
    tensors, affine = affine_layer("3", bits)
    for index, each in enumerate(codes):
        tensors |= layer(index, each)
    settings = scheme("mxfp4") | {"1": scheme("nvfp4"), "3": {"bits": bits, "group_size": 64}}
    folder = folder_of(tmp_path, tensors, settings, quantize_activations=quantizes_inputs)
    model = mx.load(folder, model=linears(*[(4, 64)] * 4))
    for index, mode in enumerate(modes):
        assert_holds(model[index].weight, mode, codes[index].values, mode if quantizes_inputs else None)
    assert torch.equal(model[3].weight, affine)


def test_settings_that_outlived_the_quantization_are_harmless(tmp_path):
    weight = torch.randn(4, 64)
    folder = folder_of(tmp_path, {"0.weight": weight}, {"bits": 4, "group_size": 64})
    assert torch.equal(mx.load(folder, model=linears((4, 64)))[0].weight, weight)


def test_what_would_be_misread_is_refused(tmp_path):
    packed = layer("0", random_codes("mxfp4", 4, 64))
    for tensors, settings, cause in [
        (affine_layer("0", 4)[0], {"bits": 4, "group_size": 64}, "MLX's affine integers"),
        (affine_layer("0", 4)[0], scheme("mxfp4"), "fits none of MLX's modes"),
        (packed, scheme("mxfp4") | {"0": scheme("nvfp4")}, "stored as mxfp4, but config.json says nvfp4"),
        ({"0.weight": packed["0.weight"]}, scheme("mxfp4"), r"lacks 0\.scales"),
    ]:
        with pytest.raises(ValueError, match=cause):
            mx.load(folder_of(tmp_path, tensors, settings), model=linears((4, 64)))


@pytest.mark.parametrize(
    ("kind", "stack", "first_layer"),
    [("mixtral", "block_sparse_moe.switch_mlp", "w1"), ("gpt_oss", "mlp.experts", "gate_proj")],
)
def test_stacked_experts_and_a_packed_embedding(kind, stack, first_layer, tmp_path, out, capsys):
    original = dense_model(kind, torch.float32)
    config = original.config
    block = "." + stack.partition(".")[0] + "."
    tensors = {name.replace(".mlp.", block): t for name, t in original.state_dict().items() if ".experts." not in name}
    table = random_codes("nvfp4", config.vocab_size, config.hidden_size)
    tensors |= layer("model.embed_tokens", table)
    wide = config.num_local_experts, config.intermediate_size, config.hidden_size
    values = {}
    for number in range(config.num_hidden_layers):
        for name, shape in {"gate_proj": wide, "up_proj": wide, "down_proj": (wide[0], wide[2], wide[1])}.items():
            module = f"model.layers.{number}.{stack}.{name}"
            codes = random_codes("nvfp4", *shape)
            multiplier = 2.0 ** torch.arange(shape[0])
            tensors |= layer(module, codes) | {f"{module}.global_scale": multiplier * 448 * 6}
            tensors |= {f"{module}.bias": torch.randn(shape[:2])} if kind == "gpt_oss" else {}
            values[name] = codes.values * multiplier[:, None, None]
    folder = folder_of(tmp_path / "in", tensors, scheme("nvfp4"), **json.loads(config.to_json_string()))
    report = mx.quantize_checkpoint(folder, out, to="compressed-tensors")
    assert report.bytes_before == pytest.approx(sum(tensor.nbytes for tensor in tensors.values()), rel=1e-3)
    assert f"model.layers.0{block}experts.0.{first_layer}.weight_packed" in raw_tensors(out)
    assert "quantization" not in json.loads((out / "config.json").read_text())
    for model, keeps_table in ((mx.load(folder), True), (mx.load(out), False)):
        embedding = model.model.embed_tokens.weight
        assert is_packed(embedding) == keeps_table and torch.equal(embedding.dequantize(), table.values)
        experts = model.model.layers[-1].mlp.experts
        halves = [values["gate_proj"], values["up_proj"]]
        wanted = torch.stack(halves, 2).flatten(1, 2).mT if kind == "gpt_oss" else torch.cat(halves, 1)
        assert_holds(experts.gate_up_proj, "nvfp4", wanted)
        if kind == "gpt_oss":
            assert torch.equal(experts.gate_up_proj_bias[:, 1::2], tensors[f"model.layers.1.{stack}.up_proj.bias"])
    assert main(["inspect", str(folder), "--check"]) == 0
    assert "mlx layout" in capsys.readouterr().out


def test_norms_convolutions_and_latent_attention_are_put_back(tmp_path, out):
    keys = random_codes("mxfp4", 2, 64, 32)
    values = random_codes("mxfp4", 2, 8, 64)
    kernel = torch.randn(6, 4, 1)
    tensors = layer("a.embed_q", keys) | layer("a.unembed_out", values) | layer("a.o", random_codes("mxfp4", 4, 64))
    tensors |= {"a.conv1d.weight": kernel, "a.q_norm.weight": torch.ones(4), "a.norm.weight": torch.ones(4)}
    tensors = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
    folder = folder_of(tmp_path / "in", tensors, scheme("mxfp4"), model_type="qwen3_5", text_config={"marked": True})
    mx.quantize_checkpoint(folder, out)
    stored = raw_tensors(out)
    assert json.loads((out / "config.json").read_text())["marked"]
    assert torch.equal(stored["a.kv_b_proj.weight"].view(2, 40, 64), torch.cat([keys.values.mT, values.values], 1))
    assert torch.equal(stored["a.conv1d.weight"], kernel.mT)
    assert (stored["a.q_norm.weight"] == 0).all() and (stored["a.norm.weight"] == 1).all()
