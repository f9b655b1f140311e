"""The scales of an FP8 KV cache, against what transformers' own cache holds."""

import pytest
import torch

import mxtensor as mx
from mxtensor._quantization.calibration.kv_cache import CacheObserver
from mxtensor._quantization.calibration.running import checked_batches, evaluating
from tests.support.models import MODELS, tiny_model

transformers = pytest.importorskip("transformers")

IDS = torch.arange(3, 51).view(2, 24)
LARGEST = 448 / 2  # What the largest value seen becomes.
DECODER = MODELS["llama"][1]
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
SLIDING = {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "qwen3": DECODER,
    "gpt2": MODELS["gpt2"][1],
    "gpt_neox": MODELS["bert"][1],
    "gemma3_text": DECODER | SLIDING,
    "lfm2": DECODER | {"layer_types": ["conv", "full_attention"]},
    "deepseek_v3": MODELS["bert"][1] | LATENT | {"num_key_value_heads": 4},
}


def cache_scales(model, calibration):
    """From one pass of the whole model over each batch."""
    observer = CacheObserver(model)
    with evaluating(model):
        for batch in checked_batches(calibration, model):
            with observer.watching(batch.token_mask()):
                batch.run(model)
    return observer.scales()


def built(kind, sizes):
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes)).eval()


def held(model):
    cache = model.generate(IDS, max_new_tokens=1, return_dict_in_generate=True, pad_token_id=0).past_key_values
    layers = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
    return [(layer.keys.abs().max().item(), layer.values.abs().max().item()) for layer in layers]


@pytest.mark.parametrize("kind", FAMILIES)
def test_scales_fit_what_the_cache_holds(kind):
    model = built(kind, FAMILIES[kind])
    expected = [(max(pair),) * 2 if kind == "deepseek_v3" else pair for pair in held(model)]
    scales = cache_scales(model, IDS.split(1))
    assert len(scales) == (1 if kind == "lfm2" else 2)
    torch.testing.assert_close(torch.tensor(list(scales.values())) * LARGEST, torch.tensor(expected))


def test_watching_changes_no_result_and_sees_into_fused_layers():
    model = tiny_model("llama")
    mx.convert(model, "mxfp8")
    observer = CacheObserver(model)
    with evaluating(model):
        expected = model(IDS).logits
        with observer.watching():
            torch.testing.assert_close(model(IDS).logits, expected, atol=1e-4, rtol=1e-4)
        seen = observer.scales()
        model(IDS + 60)
    assert observer.scales() == seen
    torch.testing.assert_close(torch.tensor(list(seen.values())) * LARGEST, torch.tensor(held(model)))


def test_padding_does_not_count():
    model = tiny_model("gpt2")
    mask = (torch.arange(24) < 2).expand(2, -1).long()
    padded = cache_scales(model, [{"input_ids": IDS, "attention_mask": mask}])
    for layer, scales in cache_scales(model, [IDS[:, :2]]).items():
        assert padded[layer] == pytest.approx(scales, rel=1e-5)
    assert padded != cache_scales(model, [IDS])


def test_layers_that_share_a_cache_share_its_scales():
    sizes = DECODER | SLIDING | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 16}
    sizes |= {"layer_types": SLIDING["layer_types"] * 2, "vocab_size_per_layer_input": 128}
    model = built("gemma4_text", sizes)
    scales = cache_scales(model, [IDS])
    assert len(scales) == 4
    (shared,) = set(scales.values())
    torch.testing.assert_close(torch.tensor(shared) * LARGEST, torch.tensor(held(model)).amax(0))
