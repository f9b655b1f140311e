import copy
import mmap
import sys

import pytest
import torch
from torch import nn

import mxtensor as mx
from mxtensor._model.memory import release_file_pages
from mxtensor._quantization import packing
from tests.support.models import dense_twin, tiny_model
from tests.support.numerics import assert_equal, assert_product, assert_same_bytes, is_packed, relative_error, varied
from tests.support.spies import OperatorCalls

IDS = torch.arange(5, 19).view(2, 7)


def logits(model):
    with torch.no_grad():
        return model(torch.linspace(-2, 2, 1536).view(2, 3, 16, 16) if model.config.model_type == "vit" else IDS).logits


def formats(model):
    return {name: str(p.format) for name, p in model.named_parameters() if is_packed(p)}


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize(
    "kind, experts",
    [(kind, None) for kind in ("llama", "gpt2", "bert", "vit")]
    + [(kind, how) for kind in ("qwen3_moe", "mixtral", "gpt_oss") for how in ("eager", "grouped_mm", "batched_mm")],
)
def test_models_match_their_dense_twins(kind, experts, format):
    model = tiny_model(kind, **({"experts_implementation": experts} if experts else {}))
    original, report = logits(model), mx.convert(model, format)
    with OperatorCalls() as calls:
        out = logits(model)
    assert set(calls.counts) == {"product"} and calls.counts["product"] >= len(report.converted) >= 8
    assert_product(out, logits(dense_twin(model)))
    assert_product(logits(model), out)
    assert relative_error(out, original) > 0.02
    matrices = {name for name, p in model.named_parameters() if p.dim() > 1}
    assert set(report.converted) == set(formats(model)) == matrices - set(report.skipped)
    assert all(name in str(report) for name in report.skipped)
    assert report.bytes_before - report.bytes_after == sum(4 * p.numel() - p.nbytes for p in model.parameters()) > 0


@pytest.mark.parametrize(
    "kind, name, axis",
    [
        ("gpt2", "transformer.h.0.mlp.c_fc.weight", 0),
        ("mixtral", "model.layers.0.mlp.experts.down_proj", 2),
        ("gpt_oss", "model.layers.0.mlp.experts.down_proj", 1),
    ],
)
def test_blocks_run_along_the_inputs(kind, name, axis):
    model = tiny_model(kind)
    expected = mx.quantize(model.get_parameter(name), "nvfp4", axis)
    mx.convert(model, "nvfp4", method="rtn")
    assert_same_bytes(model.get_parameter(name), expected)


def test_a_compiled_float32_moe_keeps_its_experts_packed():
    model = tiny_model("mixtral", experts_implementation="grouped_mm")
    mx.convert(model, "nvfp4")
    block, x = model.model.layers[0].mlp, torch.randn(1, 5, 64)
    torch._dynamo.reset()
    with torch.no_grad():
        compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
        assert_product(compiled(x), block(x))
        with torch.profiler.profile() as profile:
            compiled(x)
    assert {event.name for event in profile.events() if "mxtensor" in event.name} == {"mxtensor::frozen_product"}


def test_embeddings_heads_and_routers_wait_to_be_named():
    model = tiny_model("qwen3_moe")
    reasons = mx.convert(model, "mxfp4", include="model.layers.*").skipped
    assert "router" in reasons["model.layers.0.mlp.gate.weight"] and "include" in reasons["lm_head.weight"]
    reasons = mx.convert(model, "mxfp4").skipped
    assert "embedding" in reasons["model.embed_tokens.weight"] and "output head" in reasons["lm_head.weight"]
    assert "already packed" in reasons["model.layers.0.mlp.experts.down_proj"]
    assert len(mx.convert(model, "mxfp8", include=["*.gate", "lm_head", "*embed*"]).converted) == 4
    assert_product(logits(model), logits(dense_twin(model)))


def test_a_tie_survives_whether_or_not_it_is_converted():
    model = tiny_model("llama")
    assert "tied to lm_head" in mx.convert(model, "nvfp4").skipped["model.embed_tokens.weight"]
    assert model.lm_head.weight is model.model.embed_tokens.weight and not is_packed(model.lm_head.weight)
    mx.convert(model, "nvfp4", include="lm_head")
    for tied in (model, copy.deepcopy(model).to(torch.bfloat16)):
        assert tied.lm_head.weight is tied.model.embed_tokens.weight and is_packed(tied.lm_head.weight)
    assert_product(logits(model), logits(dense_twin(model)))


def test_formats_and_activations_by_pattern_and_filters_by_predicate():
    model = tiny_model("llama")
    report = mx.convert(
        model,
        {"*.down_proj": "mxfp8", "*.o_proj": None, "*": "NVFP4"},
        activations={"*.mlp": "mxfp8"},
        include=lambda name, module: "layers.0" in name and isinstance(module, nn.Linear),
        exclude=lambda name: name.endswith("k_proj"),
    )
    recipes = {name.split(".")[-2]: (weight.format, weight.activations) for name, weight in report.converted.items()}
    assert recipes == {
        **dict.fromkeys(["q_proj", "v_proj"], ("nvfp4", None)),
        **dict.fromkeys(["gate_proj", "up_proj"], ("nvfp4", "mxfp8")),
        "down_proj": ("mxfp8", "mxfp8"),
    }
    assert model.model.layers[0].mlp.up_proj.weight.activations == "mxfp8"


def test_layers_that_servers_fuse_share_a_global_scale():
    model = tiny_model("llama")
    attention = model.model.layers[0].self_attn
    largest = attention.k_proj.weight.data.mul_(50).abs().max()
    mx.convert(model, "nvfp4", method="rtn")
    for layer in (attention.q_proj, attention.k_proj, attention.v_proj):
        assert_equal(layer.weight.global_scale, largest / 2688)
    assert attention.o_proj.weight.global_scale < largest / 2688 / 10


@pytest.mark.parametrize("training", [False, True])
def test_torchs_own_attention_layers(training):
    encoder = nn.TransformerEncoderLayer(64, 4, 96, dropout=0.0, batch_first=True)
    model = nn.ModuleList([encoder, nn.MultiheadAttention(64, 4, kdim=40, vdim=48)]).train(training)
    assert len(mx.convert(model, "nvfp4").converted) == 8
    x, keys, values = varied(2, 5, 64), varied(3, 5, 40), varied(3, 5, 48)

    def run(layers):
        with torch.set_grad_enabled(training):
            hidden = layers[0](x)
            return layers[1](layers[0].self_attn(hidden, x, x)[0], keys, values)[0]

    with OperatorCalls() as calls:
        run(model)
    assert set(calls.counts) == {"product"}
    assert_product(run(model), run(dense_twin(model)))


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"format": "int4"}, "unknown format"),
        ({"activations": "fp5"}, "unknown format"),
        ({"include": ["0", "proj"]}, "'proj' matches no weight"),
        ({"exclude": "2"}, "exclude pattern"),
        ({"format": {"0": "mxfp4", "nothing": "mxfp8"}}, "format pattern"),
        ({"method": "magic"}, "unknown method"),
    ],
)
def test_bad_arguments_change_nothing(arguments, message):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    with pytest.raises(ValueError, match=message):
        mx.convert(model, **{"format": "nvfp4", **arguments})
    assert not formats(model)


def test_weights_that_cannot_convert_are_reported():
    model = nn.ModuleDict({"conv": nn.Conv1d(4, 4, 3), "wide": nn.Linear(32, 4).double(), "nan": nn.Linear(32, 4)})
    model["nan"].weight.data[0, 0] = torch.nan
    model["lazy"] = nn.LazyLinear(4)
    reasons = mx.convert(model, "mxfp4").skipped
    assert not formats(model)
    assert "Conv1d" in reasons["conv.weight"] and "float64" in reasons["wide.weight"] and "NaN" in reasons["nan.weight"]


def test_a_failure_leaves_a_usable_model_that_can_be_finished(monkeypatch):
    model, x = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3))), varied(2, 32)

    def fails_second(*arguments, **options):
        if formats(model):
            raise MemoryError
        return mx.quantize(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(MemoryError, match=r"stopped at 1\.weight"):
        patch.setattr(packing, "quantize", fails_second)
        mx.convert(model, "mxfp4")
    assert_product(model(x), dense_twin(model)(x))
    assert list(mx.convert(model, "mxfp4").converted) == ["1.weight", "2.weight"]


def test_offloading_hooks_move_packed_weights():
    accelerate = pytest.importorskip("accelerate")
    model, x = nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 8)), varied(2, 64)
    mx.convert(model, "nvfp4")
    expected = model(x)
    accelerate.cpu_offload(model, torch.device("cpu"))
    assert model[0].weight.is_meta and is_packed(model[0].weight)
    with OperatorCalls() as calls:
        assert_equal(model(x), expected)
    assert calls.counts == {"product": 2}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports its pages")
def test_file_pages_are_released_unless_they_were_written(tmp_path):
    def resident_kilobytes():
        mapping = open("/proc/self/smaps").read().split(str(path))[1]
        return int(mapping.split("Rss:")[1].split()[0])

    path, count = tmp_path / "weights", 256 * mmap.PAGESIZE
    path.write_bytes(bytes([1]) * count)
    mapped = torch.from_file(str(path), shared=False, size=count, dtype=torch.uint8)
    assert mapped.sum() == count and resident_kilobytes() >= count // 1024
    release_file_pages(mapped)
    assert resident_kilobytes() == 0
    mapped[count // 2] = 2
    release_file_pages(mapped)
    assert mapped.sum() == count + 1
