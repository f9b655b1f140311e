"""Fused modules compute what the modules do, and nobody can tell that they are fused."""

import copy
import gc
import io
import subprocess
import sys
import weakref
from collections import Counter

import pytest
import torch
from torch import nn

import mxtensor as mx
from tests.runtime.support import decoder, dense_decoder, operator_counts, unfused
from tests.support.models import dense_twin
from tests.support.numerics import assert_equal, is_packed, relative_error

transformers = pytest.importorskip("transformers")
ALL = {"norm", "attention", "MLP"}
# What must be fused in each family. Whatever else it has must be left alone, or the results would differ.
FAMILIES = {
    "llama": ALL,
    "qwen2": ALL,
    "qwen3": ALL,
    "gemma3_text": ALL,
    "olmo2": ALL,
    "granitemoe": {"norm", "attention", "experts"},
    "gpt_oss": {"norm", "experts"},
    "phi3": {"norm", "MLP"},
    "cohere": {"MLP"},
}
MORE_FAMILIES = {
    **dict.fromkeys(["mistral", "gemma", "granite", "smollm3", "olmo3", "ministral", "arcee", "seed_oss"], ALL),
    **dict.fromkeys(["mixtral", "qwen3_moe", "olmoe"], frozenset({"norm", "attention", "experts"})),
    "qwen2_moe": ALL | {"experts"},
    "olmo": {"attention", "MLP"},
    "starcoder2": {"attention", "MLP"},
    **dict.fromkeys(["glm", "glm4", "helium", "ernie4_5"], frozenset({"norm", "MLP"})),
    **dict.fromkeys(["stablelm", "phi", "gpt_neox"], frozenset({"MLP"})),
    **dict.fromkeys(["gpt2", "opt"], frozenset()),
}
OPERATORS = {"norm": "rms_norm", "attention": "attention_output", "MLP": "mlp", "experts": "experts"}
TOKENS = torch.arange(3, 23).view(2, 10)


def logits(model, **options):
    with torch.no_grad():
        return model(TOKENS, **options).logits


def ran(model, **options):
    with operator_counts() as counts:
        logits(model, **options)
    return counts


def generated(model, **options):
    mask = torch.ones_like(TOKENS)
    mask[0, :3] = 0
    lengths = {"min_new_tokens": 4, "max_new_tokens": 4}
    out = model.generate(
        TOKENS, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **lengths | options
    )
    return torch.stack(out.logits)


@pytest.mark.parametrize("kind", [*FAMILIES, *(pytest.param(kind, marks=pytest.mark.slow) for kind in MORE_FAMILIES)])
def test_a_family_equals_its_dense_twin(kind):
    model = dense_decoder(kind, sliding_window=6)
    report = mx.convert(model, "nvfp4")
    assert set(report.fused.values()) == (FAMILIES | MORE_FAMILIES)[kind]
    counts = ran(model)
    assert {what: counts[OPERATORS[what]] for what in set(report.fused.values())} == Counter(report.fused.values())
    twin = dense_twin(model)
    with unfused():
        expected = logits(twin), generated(twin)
    assert relative_error(logits(model), expected[0]) < 2e-5
    assert relative_error(generated(model), expected[1]) < 2e-5


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("olmo", {"clip_qkv": 500.0}),
        ("ministral3", {}),  # Its queries grow with their position, but only after thousands of tokens.
        ("llama4_text", {"intermediate_size_mlp": 96}),
    ],
)
def test_attention_with_anything_more_is_left_alone(kind, changes):
    assert "attention" not in mx.convert(dense_decoder(kind, **changes), "mxfp4").fused.values()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits_lose_no_more_than_unfused(dtype):
    model = decoder("qwen3", dtype=dtype)
    with unfused():
        plain = logits(model)
        exact = logits(dense_twin(model).double())
    assert relative_error(logits(model), exact) < 1.1 * relative_error(plain, exact)


@pytest.mark.parametrize("options", [{"cache_implementation": "static"}, {"num_beams": 2}, {"use_cache": False}])
def test_other_ways_to_generate(options):
    model = decoder("llama", attention_bias=True, mlp_bias=True)
    with operator_counts() as counts:
        found = generated(model, **options)
    with unfused():
        assert relative_error(found, generated(model, **options)) < 2e-5
    assert counts["attention_output"] == 8


def test_a_long_prompt_takes_torchs_attention():
    model, tokens = decoder("llama"), torch.randint(128, (1, 600))
    with torch.no_grad(), operator_counts() as counts:
        found = model(tokens).logits
    with torch.no_grad(), unfused():
        assert relative_error(found, model(tokens).logits) < 2e-5
    assert (counts["attention_inputs"], counts["attention_output"]) == (2, 0)


def test_names_classes_and_random_numbers_stay():
    model = dense_decoder("mixtral")
    before = list(model.state_dict()), [(name, type(each), each.forward) for name, each in model.named_modules()]
    state = torch.get_rng_state()
    report = mx.convert(model, "mxfp4")
    assert before == (
        list(model.state_dict()),
        [(name, type(each), each.forward) for name, each in model.named_modules()],
    )
    assert_equal(torch.get_rng_state(), state)
    assert "model.layers.*.mlp.experts" in repr(report) and "mxtensor" not in model.config.to_json_string()


@pytest.mark.parametrize("name", ["mlp", "mlp.up_proj", "mlp.act_fn", "self_attn.k_proj", "self_attn.q_norm"])
@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_runs_and_unfuses_only_its_own_module(name, register):
    model, seen = decoder("qwen3"), []
    operator = "mlp" if name.startswith("mlp") else "attention_inputs"
    with getattr(model.model.layers[0].get_submodule(name), register)(lambda *arguments: seen.append(name)):
        assert ran(model)[operator] == 1
    assert seen == [name] and ran(model)[operator] == 2


EDITS = {
    "activation": lambda layer: setattr(layer.mlp, "act_fn", nn.GELU()),
    "unknown activation": lambda layer: setattr(layer.mlp, "act_fn", nn.Tanh()),
    "wrapped layer": lambda layer: setattr(layer.mlp, "up_proj", nn.Sequential(layer.mlp.up_proj, nn.Tanh())),
    "forward": lambda layer: setattr(layer.mlp.down_proj, "forward", lambda x: x[..., :64]),
    "dense weight": lambda layer: setattr(layer.self_attn.v_proj, "weight", nn.Parameter(torch.randn(32, 64))),
    "new bias": lambda layer: setattr(layer.mlp.gate_proj, "bias", nn.Parameter(torch.randn(96))),
    "written weight": lambda layer: layer.mlp.down_proj.weight.copy_(torch.randn(64, 96)),
    "scaling": lambda layer: setattr(layer.self_attn, "scaling", 1.0),
    "not causal": lambda layer: setattr(layer.self_attn, "is_causal", False),
    "epsilon": lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 1.0),
    "inner epsilon": lambda layer: setattr(layer.self_attn.q_norm, "variance_epsilon", 1.0),
    "inner slope": lambda layer: setattr(layer.mlp.act_fn, "negative_slope", 0.5),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_takes_effect(edit):
    model = decoder("qwen3")
    layer = model.model.layers[0]
    if edit == "inner slope":
        layer.mlp.act_fn = nn.LeakyReLU(0.0)
    before = logits(model.eval())
    EDITS[edit](layer)
    found = logits(model.eval())
    with unfused():
        assert relative_error(found, logits(model)) < 2e-5
    assert relative_error(found, before) > 1e-3


def test_a_patched_class_or_function_takes_effect(monkeypatch):
    model = decoder("llama")
    before = logits(model)
    source = sys.modules[type(model).__module__]
    monkeypatch.setattr(source, "apply_rotary_pos_emb", lambda q, k, *tables: (-q, k))
    monkeypatch.setattr(source.LlamaMLP, "forward", lambda self, x: x)
    with unfused():
        expected = logits(model)
    assert relative_error(logits(model), expected) < 2e-5 < relative_error(before, expected)


def test_adapters_run_and_train():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    model = decoder("llama")
    before = logits(model)
    model = peft.get_peft_model(model, config).eval()
    with unfused():
        expected = logits(model)
    assert relative_error(logits(model), expected) < 2e-5 < relative_error(before, expected)
    model(TOKENS, labels=TOKENS).loss.backward()
    assert all(p.grad.abs().sum() > 0 for name, p in model.named_parameters() if "lora" in name)


def test_gradients_reach_every_dense_parameter():
    model = decoder("granitemoe")
    twin = dense_twin(model)
    for each in (model, twin):
        each(TOKENS, labels=TOKENS).loss.backward()
    for found, expected in zip(model.parameters(), twin.parameters(), strict=True):
        assert is_packed(found) or relative_error(found.grad, expected.grad) < 1e-4


def test_recorded_outputs_come_and_fusion_returns():
    model = decoder("mixtral")
    asked = {"output_router_logits": True, "output_hidden_states": True}
    with torch.no_grad():
        found = model(TOKENS, **asked)
        with unfused():
            expected = model(TOKENS, **asked)
    for name, count in (("router_logits", 2), ("hidden_states", 3)):
        assert (
            len(found[name]) == count and relative_error(torch.stack(found[name]), torch.stack(expected[name])) < 2e-5
        )
    assert ran(model)["attention_output"] == 2
    model.set_attn_implementation("eager")
    with torch.no_grad():
        assert len(model(TOKENS, output_attentions=True).attentions) == 2


def test_autocast_and_training_mode_run_unfused():
    model = decoder("llama", attention_dropout=0.5)
    with torch.autocast("cpu"):
        assert not ran(model)["mlp"]
    assert relative_error(logits(model.train()), logits(model)) > 0.01
    assert ran(model.eval())["mlp"] == 2


def through_pickle(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
def test_a_copy_is_fused_and_its_own(duplicate):
    model = decoder("granitemoe", dtype=torch.bfloat16)
    expected = logits(model)
    other = duplicate(model)
    model.model.layers[0].self_attn.o_proj.weight.copy_(torch.zeros(64, 64))
    del model
    assert_equal(logits(other), expected)
    assert ran(other)["experts"] == ran(other)["attention_output"] == 2


@pytest.mark.slow
def test_a_pickled_model_runs_in_a_new_process(tmp_path):
    torch.save(decoder("mixtral"), tmp_path / "model.pt")
    program = "import sys, torch; torch.load(sys.argv[1], weights_only=False).generate(torch.tensor([[3]]))"
    subprocess.run([sys.executable, "-c", program, tmp_path / "model.pt"], check=True)


def test_a_deleted_model_is_freed_at_once():
    model = decoder("mixtral")
    logits(model)
    references = [weakref.ref(module) for module in model.modules()]
    gc.collect()
    gc.disable()
    try:
        del model
        assert not any(reference() for reference in references)
    finally:
        gc.enable()


def test_loading_fuses_too(tmp_path):
    model = decoder("granitemoe", dtype=torch.bfloat16)
    mx.save(model, tmp_path, "mxtensor")
    loaded = mx.load(tmp_path)
    assert ran(loaded) == ran(model)
    assert_equal(logits(loaded), logits(model))


def test_experts_that_the_user_chose_stay():
    model = dense_decoder("mixtral")
    model.set_experts_implementation("eager")
    assert "experts" not in mx.convert(model, "mxfp4").fused.values() and not ran(model)["experts"]


def test_torch_compile_traces_the_models_own_code():
    model = decoder("mixtral")
    assert relative_error(logits(torch.compile(model, backend="eager", fullgraph=True)), logits(model)) < 2e-5


@pytest.mark.parametrize("tied", [False, True])
def test_an_eight_bit_head(tied, tmp_path):
    model = dense_decoder("llama", tie_word_embeddings=tied)
    model.save_pretrained(tmp_path / "dense")
    mx.convert(model, "mxfp4", activations="mxfp4", head="mxint8")
    head, embedding = model.lm_head.weight, model.model.embed_tokens.weight
    assert (head.format, head.activations, embedding is head, is_packed(embedding)) == ("mxint8", None, tied, tied)
    mx.quantize_checkpoint(
        tmp_path / "dense", tmp_path / "packed", "mxfp4", "mxtensor", activations="mxfp4", head="mxint8"
    )
    assert_equal(logits(mx.load(tmp_path / "packed")), logits(model))
    with pytest.raises(ValueError, match="no output head"):
        mx.convert(nn.Sequential(nn.Linear(32, 32)), "mxfp4", head="mxint8")
