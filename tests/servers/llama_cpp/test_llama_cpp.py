"""Exports for llama.cpp go through the converter as the report says, and run in its library."""

import shlex

import pytest
import torch

import mxtensor as mx
from mxtensor._checkpoint.servers.llama_cpp import ARCHITECTURES
from tests.servers.llama_cpp.models import MODELS, add_draft_layer, saved
from tests.servers.oracle import errors, logits_of

pytestmark = pytest.mark.slow

TOKENS = list(range(5, 21))
# Its 8-bit activations move these models' logits by 0.01 to 0.04. Rounding the weights moves them by 0.08 to 0.45.
CLOSE = 0.05
TILED_MLP = {"*.mlp": "fp8_block", "*": "nvfp4"}
CALIBRATED = {"calibration": [torch.arange(5, 69).view(2, 32)], "method": "rtn"}


def exported(source, target, format="nvfp4", **options):
    """It takes a refusal's advice on what to exclude, once."""
    try:
        return mx.quantize_checkpoint(source, target, format, server="llama.cpp", **options)
    except ValueError as error:
        patterns = shlex.split(str(error).partition("quantize the original with --exclude")[2])
        if not patterns:
            raise
    return mx.quantize_checkpoint(source, target, format, server="llama.cpp", **options | {"exclude": patterns})


def converted(llama_cpp, report, **options):
    words = shlex.split(report.command)
    llama_cpp.convert(words[2 : words.index("&&")], **options)
    return words[-1]


def distance(found, wanted):
    return float(errors(found, wanted).median())


def logits_in(folder):
    return logits_of(mx.load(folder, dtype=torch.float32), TOKENS)


def stored_weights(llama_cpp, file):
    """The FP4 tensors of a GGUF file, as llama.cpp's own package decodes them."""
    tensors = {tensor.name: tensor for tensor in llama_cpp.gguf.GGUFReader(file).tensors}
    weights = {}
    for name, tensor in tensors.items():
        if tensor.tensor_type.name in ("NVFP4", "MXFP4"):
            scale = tensors.get(name.replace(".weight", ".scale"))
            values = torch.tensor(llama_cpp.gguf.dequantize(tensor.data, tensor.tensor_type))
            weights[name] = values * torch.tensor(scale.data if scale else 1.0).view(-1, *[1] * (values.dim() - 1))
    return weights


def assert_served_alike(llama_cpp, source, report):
    file = converted(llama_cpp, report)
    packed_values = sum(
        torch.Size(weight.shape).numel() for weight in report.converted.values() if "fp4" in weight.format
    )
    assert sum(weight.numel() for weight in stored_weights(llama_cpp, file).values()) == packed_values
    wanted = logits_in(report.target)
    error = distance(llama_cpp.logits(file, TOKENS), wanted)
    print(f"error {error:.3f}")
    assert error < min(CLOSE, distance(logits_in(source), wanted) / 5)
    return file


@pytest.mark.parametrize("kind", MODELS)
def test_each_architecture_matches(kind, llama_cpp, tmp_path):
    source = saved(kind, tmp_path / "in")
    report = exported(source, tmp_path / "out", "mxfp4" if kind == "gpt_oss" else "nvfp4")
    assert_served_alike(llama_cpp, source, report)


def test_every_architecture_that_we_accept_has_a_model_here(llama_cpp):
    auto = pytest.importorskip("transformers.models.auto.modeling_auto")
    text, images = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    assert {(images if "vision_config" in MODELS[kind] else text)[kind] for kind in MODELS} == set(ARCHITECTURES)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"to": "compressed-tensors"}),
        ("mixtral", {"to": "compressed-tensors", "shard_size": "200kB"}),
        ("llama", {"head": "nvfp4"}),
        ("llama", {"kv_cache": "fp8", **CALIBRATED}),
        ("mixtral", {"format": {"*.self_attn": "fp8", "*": "nvfp4"}}),
        ("olmo", {"format": {"*.self_attn": "fp8_tensor", "*": "nvfp4"}, "to": "compressed-tensors"}),
        ("deepseek_v3", {"format": {"*.self_attn": "fp8", "*": "nvfp4"}}),
        ("llama", {"format": TILED_MLP}),
        ("mixtral", {"exclude": "*.layers.0.mlp.experts"}),
        ("mixtral", {"exclude": "*.layers.0.mlp.experts.down_proj"}),
    ],
)
def test_other_choices_match(kind, options, llama_cpp, tmp_path):
    source = saved(kind, tmp_path / "in")
    assert_served_alike(llama_cpp, source, exported(source, tmp_path / "out", **options))


@pytest.mark.parametrize("activations", ["nvfp4", {"*.experts": "nvfp4", "*": None}])
def test_quantized_activations_are_ignored_as_the_report_says(activations, llama_cpp, tmp_path):
    source = saved("mixtral", tmp_path / "in")
    report = exported(source, tmp_path / "out", activations=activations, **CALIBRATED)
    exported(source, tmp_path / "weight-only", method="rtn")
    found = llama_cpp.logits(converted(llama_cpp, report), TOKENS)
    assert distance(found, logits_in(tmp_path / "weight-only")) < CLOSE < distance(found, logits_in(report.target))
    assert any("ignores the activations' format" in note for note in report.notes)


def test_part_of_a_tile_is_read_rightly_in_compressed_tensors(llama_cpp, tmp_path):
    source = saved("llama", tmp_path / "in", intermediate_size=192)
    report = exported(source, tmp_path / "out", TILED_MLP, activations={"*.mlp": "fp8_block"})
    mx.quantize_checkpoint(source, tmp_path / "weight-only", TILED_MLP)
    assert report.layout == "compressed-tensors"
    assert distance(llama_cpp.logits(converted(llama_cpp, report), TOKENS), logits_in(tmp_path / "weight-only")) < CLOSE


@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", "glm4_moe"])
def test_layers_of_multi_token_prediction_reach_the_file(kind, llama_cpp, tmp_path):
    source = saved(kind, tmp_path / "in", num_nextn_predict_layers=1)
    if kind == "glm4_moe":
        norms = [f"model.layers.2.{name}" for name in ("enorm", "hnorm", "shared_head.norm")]
        add_draft_layer(source, "model.layers.2", ["model.layers.2.eh_proj"], norms)
    else:
        norms = ["mtp.norm", "mtp.pre_fc_norm_hidden", "mtp.pre_fc_norm_embedding"]
        add_draft_layer(source, "mtp.layers.0", ["mtp.fc"], norms)
    file = assert_served_alike(llama_cpp, source, exported(source, tmp_path / "out"))
    assert "blk.2.nextn.eh_proj.weight" in [tensor.name for tensor in llama_cpp.gguf.GGUFReader(file).tensors]


@pytest.mark.parametrize(
    ("kind", "changes", "options"),
    [
        ("olmo", {}, {}),
        ("deepseek_v3", {}, {}),
        ("qwen3_next", {}, {}),
        ("llama", {"intermediate_size": 96}, {}),
        ("llama", {"tie_word_embeddings": True}, {"head": "nvfp4"}),
        ("llama", {}, {"format": "mxfp4", "to": "compressed-tensors"}),
        ("llama", {}, {"format": "mxfp8"}),
        ("mixtral", {}, {"exclude": "*.down_proj"}),
        ("llama", {"intermediate_size": 192}, {"format": TILED_MLP}),
        ("llama", {}, {"format": TILED_MLP, "to": "compressed-tensors"}),
    ],
)
def test_what_we_refuse_does_fail_or_mislead(kind, changes, options, llama_cpp, tmp_path):
    source = saved(kind, tmp_path / "in", **changes)
    options = {"format": "nvfp4", "to": "modelopt"} | options
    with pytest.raises(ValueError, match=r"llama\.cpp could not serve"):
        mx.quantize_checkpoint(source, tmp_path / "out", server="llama.cpp", **options)
    mx.quantize_checkpoint(source, tmp_path / "out", **options)

    def serve():
        flags = ["--no-mtp"] if kind == "qwen3_next" else []
        llama_cpp.convert([tmp_path / "out", "--outfile", tmp_path / "model.gguf", *flags])
        return llama_cpp.logits(tmp_path / "model.gguf", TOKENS)

    if kind == "olmo" or changes == {"intermediate_size": 192}:
        assert distance(serve(), logits_in(tmp_path / "out")) > (4 if kind == "olmo" else 1) * CLOSE
        return
    causes = "not found|number of tensors|cannot reshape|not yet supported|broadcast|Unprocessed experts|block layout"
    with pytest.raises((ValueError, RuntimeError), match=causes):
        serve()


def in_rotary_order(weight, heads):
    """llama.cpp turns neighbouring values of a head, where transformers pairs its two halves."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def assert_holds_our_values(llama_cpp, file, model):
    wanted = {}
    for index, layer in enumerate(model.model.layers):
        attention = {name: getattr(layer.self_attn, f"{name}_proj").weight.dequantize() for name in "qkvo"}
        own = {
            "attn_q": in_rotary_order(attention["q"], model.config.num_attention_heads),
            "attn_k": in_rotary_order(attention["k"], model.config.num_key_value_heads),
            "attn_v": attention["v"],
            "attn_output": attention["o"],
        }
        if hasattr(layer.mlp, "experts"):
            own["ffn_gate_exps"], own["ffn_up_exps"] = layer.mlp.experts.gate_up_proj.dequantize().chunk(2, dim=1)
            own["ffn_down_exps"] = layer.mlp.experts.down_proj.dequantize()
        else:
            own |= {f"ffn_{n}": getattr(layer.mlp, f"{n}_proj").weight.dequantize() for n in ("gate", "up", "down")}
        wanted |= {f"blk.{index}.{name}.weight": weight for name, weight in own.items()}
    torch.testing.assert_close(stored_weights(llama_cpp, file), wanted, rtol=0, atol=0)


def test_the_file_holds_our_experts(llama_cpp, tmp_path):
    report = exported(saved("mixtral", tmp_path / "in"), tmp_path / "out")
    assert_holds_our_values(llama_cpp, converted(llama_cpp, report), mx.load(report.target))


def test_the_file_holds_our_mxfp4_experts(llama_cpp, tmp_path):
    report = exported(saved("gpt_oss", tmp_path / "in"), tmp_path / "out", "mxfp4")
    wanted = {}
    for index, layer in enumerate(mx.load(report.target).model.layers):
        gate_up = layer.mlp.experts.gate_up_proj.dequantize().mT
        own = {"gate": gate_up[:, ::2], "up": gate_up[:, 1::2], "down": layer.mlp.experts.down_proj.dequantize().mT}
        wanted |= {f"blk.{index}.ffn_{name}_exps.weight": weight for name, weight in own.items()}
    torch.testing.assert_close(stored_weights(llama_cpp, converted(llama_cpp, report)), wanted, rtol=0, atol=0)


def test_a_real_model_answers(llama_cpp, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    report = mx.quantize_checkpoint(name, tmp_path / "it's {a} model", "nvfp4", server="llama.cpp")
    file = converted(llama_cpp, report, has_tokenizer=True)
    model = mx.load(report.target, dtype=torch.float32)
    assert_holds_our_values(llama_cpp, file, model)
    error = distance(llama_cpp.logits(file, TOKENS), logits_of(model, TOKENS))
    answer = llama_cpp.run(file, "answer", "What is the capital of France?").decode()
    print(f"error {error:.3f}: {answer}")
    assert error < CLOSE and "Paris" in answer
    assert llama_cpp.gguf.GGUFReader(file).fields["general.base_model.0.repo_url"].contents().endswith(name)
