"""diffusers' components and pipelines."""

import copy
import json

import pytest
import torch

import mxtensor as mx
from tests.checkpoint.support import assert_same_weights, raw_tensors, safetensors, settings
from tests.support.diffusion import ABSENT, denoised, diffusion_model, flux_pipeline, model_class
from tests.support.models import dense_twin
from tests.support.numerics import assert_equal, is_packed, relative_error

diffusers = pytest.importorskip("diffusers")
peft = pytest.importorskip("peft")
MXTensorConfig = pytest.importorskip("mxtensor.integrations.diffusers").MXTensorConfig
merge_lora = pytest.importorskip("mxtensor.integrations.peft").merge_lora

KINDS = ["flux", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("wan", "unet"))]


def from_pretrained(kind, folder, **options):
    model, facts = model_class(kind).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(facts.values())
    return model


def converted(kind, *args, **kwargs):
    model = diffusion_model(kind)
    mx.convert(model, *args, **kwargs)
    return model


def assert_same_model(actual, expected, global_scale_steps=0):
    assert type(actual) is type(expected)
    assert_same_weights(actual, expected, global_scale_steps)
    assert not any(weight.requires_grad for weight in actual.parameters() if is_packed(weight))
    for tensor in (*actual.parameters(), *expected.parameters()):
        if not is_packed(tensor):  # A mapped file leaves it unaligned, which changes the order of BLAS's sums.
            tensor.data = tensor.data.clone()
    assert relative_error(denoised(actual), denoised(expected)) <= global_scale_steps * 1e-5


@pytest.mark.parametrize("kind", KINDS)
def test_quantize_at_load_then_save_and_load_again(kind, tmp_path):
    dense, expected = diffusion_model(kind), converted(kind, "nvfp4")
    rounding = relative_error(denoised(expected), denoised(dense))
    assert relative_error(denoised(expected), denoised(dense_twin(expected))) < rounding / 100
    dense.save_pretrained(tmp_path / "dense", max_shard_size="200KB")
    model = from_pretrained(kind, tmp_path / "dense", quantization_config=MXTensorConfig("nvfp4"))
    assert_same_model(model, expected)
    assert model.get_memory_footprint() == sum(t.nbytes for t in [*model.parameters(), *model.buffers()])
    assert model.get_memory_footprint() < dense.get_memory_footprint()
    copy.deepcopy(model).save_pretrained(tmp_path / "a", max_shard_size="50KB")
    expected.save_pretrained(tmp_path / "b")
    assert "quantization_config" not in expected.config
    for folder in (tmp_path / "a", tmp_path / "b"):
        assert settings(folder) == {"quant_method": "mxtensor", "version": 1}
        assert_same_model(from_pretrained(kind, folder), expected)
        assert_same_model(mx.load(folder), expected)
    model.dequantize()
    assert_equal(denoised(model), denoised(dense_twin(expected)))
    assert "quantization_config" not in model.config


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("format", "layout"), [("nvfp4", "compressed-tensors"), pytest.param("fp8", "mxtensor", marks=pytest.mark.slow)]
)
def test_a_streamed_checkpoint_and_a_saved_model_open_in_both_ways(kind, format, layout, tmp_path):
    diffusion_model(kind).save_pretrained(tmp_path / "dense")
    expected = converted(kind, format)
    mx.quantize_checkpoint(tmp_path / "dense", tmp_path / "streamed", format, layout, shard_size="100kB")
    mx.save(expected, tmp_path / "saved", layout)
    mx.save(expected, tmp_path / "saved", layout, overwrite=True, shard_size="30kB")
    assert not (tmp_path / "saved/diffusion_pytorch_model.safetensors").exists()
    for folder in ("streamed", "saved"):
        assert_same_model(from_pretrained(kind, tmp_path / folder), expected, global_scale_steps=1)
        assert_same_model(mx.load(tmp_path, subfolder=folder), expected, global_scale_steps=1)


@pytest.mark.slow
def test_what_a_model_keeps_in_float32_stays_so(tmp_path):
    diffusion_model("wan").save_pretrained(tmp_path / "dense")
    dense = from_pretrained("wan", tmp_path / "dense", torch_dtype=torch.bfloat16)
    options = {"torch_dtype": torch.bfloat16, "quantization_config": MXTensorConfig("mxfp4")}
    model = from_pretrained("wan", tmp_path / "dense", **options)
    dtypes = {name: tensor.dtype for name, tensor in dense.state_dict().items()}
    assert {name: tensor.dtype for name, tensor in model.state_dict().items()} == dtypes
    assert set(dtypes.values()) == {torch.float32, torch.bfloat16}
    mx.save(model, tmp_path / "packed")
    assert_same_model(mx.load(tmp_path / "packed"), model)
    assert_same_model(from_pretrained("wan", tmp_path / "packed", torch_dtype=torch.bfloat16), model)


@pytest.mark.slow
def test_an_autoencoder_with_the_older_names_for_its_attention(tmp_path):
    diffusion_model("vae").save_pretrained(tmp_path / "dense")
    older = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    tensors = raw_tensors(tmp_path / "dense")
    for new, old in older.items():
        tensors = {name.replace(new, old): tensor.clone() for name, tensor in tensors.items()}
    safetensors.save_file(tensors, tmp_path / "dense/diffusion_pytorch_model.safetensors")
    mx.quantize_checkpoint(tmp_path / "dense", tmp_path / "packed", "nvfp4", "mxtensor")
    for model in (
        from_pretrained("vae", tmp_path / "dense", quantization_config=MXTensorConfig("nvfp4")),
        from_pretrained("vae", tmp_path / "packed"),
        mx.load(tmp_path / "packed"),
    ):
        assert_same_weights(model, converted("vae", "nvfp4"))


@pytest.mark.slow
def test_push_to_hub(hub):
    model = converted("flux", "nvfp4")
    model.push_to_hub("someone/tiny")
    assert_same_model(from_pretrained("flux", "someone/tiny"), model)
    assert_same_model(mx.load("someone/tiny"), model)


@pytest.mark.slow
def test_pytorchs_own_files_hold_packed_weights_too(out):
    model = converted("flux", "mxfp4")
    model.save_pretrained(out, safe_serialization=False)
    assert_same_model(from_pretrained("flux", out, use_safetensors=False), model)


@pytest.mark.slow
def test_a_class_that_diffusers_lacks_is_never_looked_for_elsewhere(out):
    mx.save(converted("flux", "nvfp4"), out)
    config = json.loads((out / "config.json").read_text())
    for name in ("Homemade", "FluxPipeline", "utils"):
        (out / "config.json").write_text(json.dumps(config | {"_class_name": name}))
        with pytest.raises(ValueError, match=f"has no model called '{name}'.*build the model yourself"):
            mx.load(out)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, pytest.param(torch.float8_e5m2, marks=pytest.mark.slow)])
def test_a_single_file_of_plain_float8_is_a_source(dtype, tmp_path):
    expected, file = diffusion_model("flux"), tmp_path / "flux-fp8.safetensors"
    expected.save_config(tmp_path / "config")
    tensors = {name: tensor.to(dtype) for name, tensor in expected.state_dict().items()}
    safetensors.save_file(tensors, file)
    expected.load_state_dict(tensors)
    mx.convert(expected.bfloat16(), "nvfp4")
    options = {"config": str(tmp_path / "config"), "torch_dtype": torch.bfloat16, "local_files_only": True}
    assert_same_model(type(expected).from_single_file(file, quantization_config=MXTensorConfig(), **options), expected)
    mx.quantize_checkpoint(file, tmp_path / "streamed", "nvfp4", "mxtensor")
    assert_same_model(mx.load(tmp_path / "streamed", model=diffusion_model("flux").bfloat16()), expected)


def test_float8_with_scales_of_an_unknown_name_is_not_taken_for_plain(tmp_path):
    tensors = {"fc.weight": torch.randn(32, 32).to(torch.float8_e4m3fn), "fc.weightscale": torch.tensor(0.01)}
    safetensors.save_file(tensors, tmp_path / "scaled.safetensors")
    with pytest.raises(ValueError, match=r"scheme that fc\.weightscale belongs to"):
        mx.quantize_checkpoint(tmp_path / "scaled.safetensors", tmp_path / "out", "nvfp4")


def load_pipeline(folder, **options):
    return diffusers.FluxPipeline.from_pretrained(folder, **ABSENT, **options)


@torch.no_grad()
def image(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(2)
    pooled = pipeline.text_encoder(torch.arange(8)[None]).pooler_output
    prompt = {"prompt_embeds": torch.randn(1, 4, 64, generator=generator), "pooled_prompt_embeds": pooled}
    return pipeline(**prompt, height=8, width=8, num_inference_steps=2, generator=generator, output_type="pt").images


def packed_pipeline():
    pipeline = flux_pipeline()
    for part in (pipeline.transformer, pipeline.text_encoder):
        mx.convert(part, "nvfp4")
    return pipeline


@pytest.mark.slow
def test_a_pipeline_quantizes_at_load_saves_and_loads(tmp_path):
    flux_pipeline().save_pretrained(tmp_path / "dense")
    expected = packed_pipeline()
    config = diffusers.PipelineQuantizationConfig("mxtensor", {"format": "nvfp4"}, ["transformer", "text_encoder"])
    loaded = load_pipeline(tmp_path / "dense", quantization_config=config)
    loaded.save_pretrained(tmp_path / "a")
    expected.save_pretrained(tmp_path / "b")
    for pipeline in (
        loaded,
        load_pipeline(tmp_path / "a"),
        load_pipeline(tmp_path / "b"),
    ):
        assert_same_weights(pipeline.transformer, expected.transformer)
        assert_same_weights(pipeline.text_encoder, expected.text_encoder)
        assert_equal(image(pipeline), image(expected))
    with pytest.raises(ValueError, match=r"is a pipeline; name the folder of one of its models \(text_encoder, tr"):
        mx.quantize_checkpoint(tmp_path / "dense", tmp_path / "out", "nvfp4")


def add_lora(model, targets=("to_q", "to_v"), name="default"):
    torch.manual_seed(3)
    model.add_adapter(peft.LoraConfig(r=4, target_modules=list(targets), init_lora_weights=False), name)
    return model


def test_a_pipeline_loads_fuses_unfuses_and_unloads_a_lora(out):
    trained = flux_pipeline()
    layers = {
        "transformer_lora_layers": peft.get_peft_model_state_dict(add_lora(trained.transformer)),
        "text_encoder_lora_layers": peft.get_peft_model_state_dict(add_lora(trained.text_encoder, ["q_proj"])),
    }
    trained.save_lora_weights(out, **layers)
    pipeline = packed_pipeline()
    original = copy.deepcopy(pipeline.transformer), copy.deepcopy(pipeline.text_encoder)
    plain = image(pipeline)
    pipeline.load_lora_weights(out, weight_name="pytorch_lora_weights.safetensors")
    adapted = image(pipeline)
    effect = relative_error(adapted, plain)
    assert effect > 1e-3 and hasattr(pipeline.text_encoder, "peft_config")
    with pytest.warns(UserWarning, match="packed layers dense") as caught:
        pipeline.fuse_lora(components=["transformer", "text_encoder"])
    assert {str(warning.message).split()[2] for warning in caught if "fusing" in str(warning.message)} == {"4", "1"}
    assert relative_error(image(pipeline), adapted) < effect / 100
    pipeline.unfuse_lora(components=["transformer", "text_encoder"])
    assert_equal(image(pipeline), adapted)
    pipeline.unload_lora_weights()
    assert_same_weights(pipeline.transformer, original[0])
    assert_same_weights(pipeline.text_encoder, original[1])


@pytest.mark.filterwarnings("ignore:fusing made", "ignore:repacking left")
@pytest.mark.parametrize("kind", KINDS)
def test_a_fused_lora_outlasts_its_unloading(kind, out):
    model = add_lora(converted(kind, "nvfp4"))
    adapted, repacked = denoised(model), copy.deepcopy(model)
    effect = relative_error(adapted, denoised(converted(kind, "nvfp4")))
    model.fuse_lora(safe_fusing=True)
    model.unload_lora()
    assert relative_error(denoised(model), adapted) < effect / 100
    assert not any(map(is_packed, model.buffers()))
    model.save_pretrained(out)
    assert_same_model(from_pretrained(kind, out), model)
    _, lost = merge_lora(repacked, repack=True)
    assert lost and all(is_packed(repacked.get_submodule(name).weight) for name in lost)
    assert relative_error(denoised(repacked), adapted) < effect / 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:fusing made")
def test_only_the_layers_of_the_fused_adapter_become_dense_and_a_failure_changes_none():
    model = add_lora(add_lora(converted("flux", "mxfp8"), ["to_q"], "first"), ["to_k"], "second")
    attention = model.transformer_blocks[0].attn
    attention.to_k.lora_A["second"].weight.data.fill_(torch.nan)
    with pytest.raises(ValueError, match="NaNs detected"):
        model.fuse_lora(safe_fusing=True, adapter_names=["second"])
    assert is_packed(attention.to_k.weight)
    model.fuse_lora(adapter_names=["first"])
    assert not is_packed(attention.to_q.weight) and is_packed(attention.to_k.weight)
    model.unfuse_lora()
    assert is_packed(attention.to_q.weight)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_offloading_keeps_weights_packed(kind, tmp_path):
    accelerate, cpu = pytest.importorskip("accelerate"), torch.device("cpu")
    expected = denoised(converted(kind, "nvfp4"))
    sequential, whole, blocks, leaves = (converted(kind, "nvfp4") for _ in range(4))
    accelerate.cpu_offload(sequential, cpu, offload_buffers=True)  # What a pipeline's two methods call.
    accelerate.cpu_offload_with_hook(whole, cpu)
    blocks.enable_group_offload(cpu, cpu, "block_level", num_blocks_per_group=1)
    leaves.enable_group_offload(cpu, cpu, "leaf_level")
    later = accelerate.cpu_offload(diffusion_model(kind), cpu)
    mx.convert(later, "nvfp4")
    for model in (sequential, whole, blocks, leaves, later):
        assert_equal(denoised(model), expected)
        assert any(map(is_packed, model.parameters()))


def test_a_pipeline_offloads_its_models():
    pipeline = packed_pipeline()
    pipeline.enable_model_cpu_offload(device="cpu")
    assert_equal(image(pipeline), image(packed_pipeline()))
    assert_same_weights(pipeline.transformer, packed_pipeline().transformer)


@pytest.mark.slow
def test_offloading_to_disk_is_refused(tmp_path):
    cpu = torch.device("cpu")
    model = diffusion_model("flux")
    model.save_pretrained(tmp_path / "dense")
    with pytest.raises(ValueError, match="cannot be offloaded to disk"):
        from_pretrained("flux", tmp_path / "dense", quantization_config=MXTensorConfig(), device_map={"": "disk"})
    model.enable_group_offload(cpu, cpu, "leaf_level", offload_to_disk_path=str(tmp_path / "a"))
    with pytest.raises(ValueError, match="convert before you enable it"):
        mx.convert(model, "nvfp4")
    packed = converted("flux", "nvfp4")
    with pytest.raises(ValueError, match="cannot be offloaded to disk"):
        packed.enable_group_offload(cpu, cpu, "leaf_level", offload_to_disk_path=str(tmp_path / "b"))
    assert_equal(denoised(packed), denoised(converted("flux", "nvfp4")))
