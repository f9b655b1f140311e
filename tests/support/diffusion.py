"""Tiny diffusers models with random weights, and inputs for them."""

import pytest
import torch

_HEADS = {"attention_head_dim": 32, "num_attention_heads": 2}
MODELS = {
    "flux": (
        "FluxTransformer2DModel",
        {"in_channels": 16, "num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 64, **_HEADS}
        | {"pooled_projection_dim": 32, "axes_dims_rope": [8, 12, 12]},
    ),
    "wan": (
        "WanTransformer3DModel",
        {"in_channels": 4, "out_channels": 4, "text_dim": 32, "freq_dim": 256, "ffn_dim": 64, "num_layers": 1, **_HEADS}
        | {"rope_max_seq_len": 32},
    ),
    "unet": (
        "UNet2DConditionModel",
        {"block_out_channels": [32, 64], "layers_per_block": 1, "sample_size": 8, "cross_attention_dim": 32}
        | {"down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"]}
        | {"up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"]},
    ),
    "vae": ("AutoencoderKL", {"block_out_channels": [32], "latent_channels": 4, "shift_factor": 0.0}),
}
ABSENT = dict.fromkeys(["tokenizer", "tokenizer_2", "text_encoder_2"])  # The parts that the tiny pipeline lacks.


def model_class(kind):
    return getattr(pytest.importorskip("diffusers"), MODELS[kind][0])


def diffusion_model(kind):
    torch.manual_seed(0)
    return model_class(kind)(**MODELS[kind][1]).eval()


def flux_pipeline():
    transformers = pytest.importorskip("transformers")
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    encoder = transformers.CLIPTextModel(transformers.CLIPTextConfig(vocab_size=64, eos_token_id=2, **sizes))
    parts = {"transformer": diffusion_model("flux"), "vae": diffusion_model("vae"), "text_encoder": encoder.eval()}
    return diffusers.FluxPipeline(scheduler=diffusers.FlowMatchEulerDiscreteScheduler(), **parts, **ABSENT)


@torch.no_grad()
def denoised(model):
    generator = torch.Generator().manual_seed(1)

    def noise(*shape):
        return torch.randn(shape, generator=generator).to(model.dtype)

    step = torch.tensor([0.5])
    if "Flux" in type(model).__name__:
        places = {"img_ids": torch.arange(24.0).view(8, 3), "txt_ids": torch.zeros(4, 3)}
        return model(noise(1, 8, 16), noise(1, 4, 64), noise(1, 32), step, **places).sample
    if "Wan" in type(model).__name__:
        return model(noise(1, 4, 2, 4, 4), step, noise(1, 4, 32)).sample
    return model(noise(1, 4, 8, 8), step, noise(1, 4, 32)).sample
