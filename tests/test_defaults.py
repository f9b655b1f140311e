"""What a default conversion leaves dense, and how to ask for it all the same."""

import pytest
import torch
from torch import nn

import mxtensor as mx
from tests.support.architectures import tiny, tiny_config
from tests.support.models import tiny_model
from tests.support.numerics import is_packed

transformers = pytest.importorskip("transformers")


def on_meta(task, kind):
    with torch.device("meta"):
        return tiny(task, kind)


def tree(**children):
    return nn.ModuleDict(children)


def square():
    return nn.Linear(64, 64)


def reasons(report, *words):
    """Why the weights with these words in their names were skipped. None of them may have been converted."""
    assert not [name for name in report.converted if any(word in name for word in words)]
    return {why.partition(";")[0] for name, why in report.skipped.items() if any(word in name for word in words)}


@pytest.mark.parametrize(
    ("task", "kind", "tower", "projector"),
    [
        ("vision-language", "llava", "vision_tower", "multi_modal_projector"),
        ("vision-language", "qwen2_5_vl", "visual.blocks", None),
        ("vision-language", "blip-2", "qformer.encoder", "language_projection"),
        ("seq2seq", "granite_speech", "model.encoder", "projector"),
    ],
)
def test_towers_and_projectors_stay_dense(task, kind, tower, projector):
    for model in (on_meta(task, kind), on_meta(task, kind).base_model, tree(wrapped=on_meta(task, kind))):
        report = mx.convert(model, "nvfp4")
        assert report.converted and all("language_model" in name for name in report.converted)
        assert "vision or audio tower" in reasons(report, tower.removeprefix("model."))
        assert not projector or reasons(report, projector) & {"projector of a vision or audio tower"}


def test_the_tower_of_a_model_without_a_class_is_found_by_name(tmp_path):
    language = tree(embed_tokens=nn.Embedding(8, 64), mlp=square())
    mx.save(tree(vision_model=tree(fc=square()), mlp1=nn.Sequential(square()), language_model=language), tmp_path / "a")
    report = mx.quantize_checkpoint(tmp_path / "a", tmp_path / "b", "nvfp4")
    assert list(report.converted) == ["language_model.mlp.weight"]


@pytest.mark.parametrize(
    ("task", "kind", "body"),
    [("image", "clip", "vision_model"), ("speech", "whisper", "encoder"), ("ctc", "parakeet_ctc", "encoder")],
)
def test_a_vision_or_audio_model_is_converted(task, kind, body):
    assert any(body in name for name in mx.convert(on_meta(task, kind), "nvfp4").converted)


def test_both_halves_of_a_model_that_compares_images_with_text_are_converted():
    with torch.device("meta"):
        converted = mx.convert(transformers.AutoModel.from_config(tiny_config("clip")), "nvfp4").converted
    assert {"vision_model", "text_model"} <= {name.partition(".")[0] for name in converted}


@pytest.mark.parametrize(
    ("choice", "packs_tower"),
    [
        ({"format": "nvfp4", "include": "*.vision_tower"}, True),
        ({"format": "nvfp4", "include": "*"}, True),
        ({"format": {"*.vision_tower.*": "mxfp8", "*": "nvfp4"}}, True),
        ({"format": {"*.q_proj": "mxfp8", "*": "nvfp4"}}, False),
        ({"format": {"model.*": "nvfp4"}}, False),
    ],
)
def test_a_tower_is_packed_when_it_is_asked_for(choice, packs_tower):
    converted = mx.convert(on_meta("vision-language", "llava"), **choice).converted
    assert any("vision_tower" in name and "q_proj" in name for name in converted) == packs_tower
    assert "include" in choice or not any("embed" in name for name in converted)


class TopKRouter(nn.Sequential):
    pass


@pytest.mark.parametrize(
    ("name", "router"),
    [
        ("gate", lambda: tree(wg=square())),
        ("gate", lambda: nn.Sequential(square(), nn.ReLU(), square())),
        ("router", lambda: tree(inner=tree(proj=square()))),
        ("chooser", lambda: TopKRouter(square())),
        ("switch", lambda: nn.Linear(64, 2)),
    ],
)
def test_a_router_stays_dense_however_it_is_wrapped(name, router):
    def model():
        return tree(mlp=tree(experts=nn.ModuleList([square(), square()]), **{name: router()}))

    for choice in ({"format": "nvfp4"}, {"format": "nvfp4", "include": "mlp.*"}, {"format": {"mlp.*": "nvfp4"}}):
        report = mx.convert(model(), **choice)
        assert len(report.converted) == 2 and reasons(report, name) == {"MoE router"}
    assert not mx.convert(model(), "nvfp4", include=["*.experts", f"*.{name}"]).skipped
    assert not mx.convert(model(), {f"*.{name}": "mxfp8", "*": "nvfp4"}).skipped


@pytest.mark.parametrize(
    ("kind", "task", "head"),
    [
        ("roberta", "SequenceClassification", "classifier"),
        ("distilbert", "SequenceClassification", "pre_classifier"),
        ("bert", "MaskedLM", "transform"),
        ("t5", "QuestionAnswering", "qa_outputs"),
        ("whisper", "AudioClassification", "projector"),
    ],
)
def test_a_task_head_stays_dense(kind, task, head):
    with torch.device("meta"):
        model = getattr(transformers, f"AutoModelFor{task}").from_config(tiny_config(kind))
    report = mx.convert(model, "nvfp4")
    assert report.converted and reasons(report, head) == {"task head"}
    assert mx.convert(model, {f"*{head}*": "mxfp8"}).converted


@pytest.mark.parametrize("convert", [mx.convert, mx.training.convert])
@pytest.mark.parametrize("include", [None, "*", "*.q_proj", "*attn*"])
def test_adapters_stay_dense_and_trainable(convert, include):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=32, target_modules=["q_proj"], modules_to_save=["o_proj"])
    model = peft.get_peft_model(tiny_model("llama"), config)
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    report = convert(model, "mxfp8", include=include)
    assert trained <= report.skipped.keys() and any("q_proj.base_layer" in name for name in report.converted)
    assert all(model.get_parameter(name).requires_grad for name in trained)
    assert len(convert(model, "mxfp8", include="*.lora_A").converted) == 2


def test_what_a_model_keeps_in_float32_stays_dense():
    model = on_meta("seq2seq", "t5")
    assert reasons(mx.convert(model, "nvfp4"), ".wo.") == {"listed in the model's _keep_in_fp32_modules"}
    assert len(mx.convert(model, {"*.wo": "mxfp8", "*": "nvfp4"}).converted) == 4


def test_a_layer_that_servers_fuse_with_such_a_one_stays_dense_too():
    report = mx.convert(on_meta("causal", "deepseek_v32"), "nvfp4")
    assert reasons(report, "indexer.wk") == {"servers fuse it with a layer that the model keeps in float32"}


def test_that_list_holds_whole_names():
    model = tree(wo=square(), word=square(), two=square(), block=tree(wo=square()))
    model._keep_in_fp32_modules = ["wo"]
    assert list(mx.convert(model, "nvfp4").converted) == ["word.weight", "two.weight"]


def test_a_transformers_layer_narrower_than_a_block_stays_dense():
    model = tiny("causal", "mamba")
    narrow = model.backbone.layers[0].mixer.dt_proj = nn.Linear(16, 64)
    name = "backbone.layers.0.mixer.dt_proj.weight"
    assert "16 inputs are fewer than a block of 32" in mx.convert(model, "mxfp4").skipped[name]
    assert name in mx.convert(model, "mxfp4", include="*.dt_proj").converted and is_packed(narrow.weight)
    model.backbone.layers[0].mixer.dt_proj = nn.Linear(16, 64)
    assert name in mx.convert(model, "nvfp4").converted
    assert mx.convert(nn.Linear(8, 8), "mxfp4").converted
