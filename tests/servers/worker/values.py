"""The values that packed tensors stand for, written from the formats' definitions."""

import torch
import torch.nn.functional as F
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import ref_nvfp4_quant_dequant

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3_MAX = 448
TILE = 128


def elements(data):
    if data.dtype != torch.uint8:
        return data.float()
    return E2M1[torch.stack([data & 15, data >> 4], -1).flatten(-2).long()]


def in_blocks(data, scale):
    """Blocks along each row, under E8M0 bytes or floating scales."""
    values = elements(data)
    factors = torch.exp2(scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()
    return (values.unflatten(-1, (factors.shape[-1], -1)) * factors[..., None]).flatten(-2)


def in_tiles(data, scale):
    factors = scale.float().repeat_interleave(TILE, -2).repeat_interleave(TILE, -1)
    return data.float() * factors[..., : data.shape[-2], : data.shape[-1]]


def as_nvfp4(x, reciprocal_scale):
    return ref_nvfp4_quant_dequant(x.flatten(0, -2), reciprocal_scale.float(), 16).view_as(x)


def as_fp8(x, scale=None, group=None):
    """Rounds under a static scale, or else one for each group of a token's values, or for all of them."""
    if group is not None:
        padded = F.pad(x, (0, -x.shape[-1] % group))
        return as_fp8(padded.unflatten(-1, (-1, group))).flatten(-2)[..., : x.shape[-1]]
    if scale is None:
        scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / E4M3_MAX
    return fp8_codes(x, scale)[0].float() * scale


def fp8_codes(x, scale):
    return (x.float() / scale).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn), scale
