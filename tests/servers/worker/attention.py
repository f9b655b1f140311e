"""Attention over one prompt, with no cache."""

import torch
import torch.nn.functional as F
from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.platforms.cpu import CpuPlatform

from tests.servers.worker import values


def causal(query, key, value, scale, window=None, cap=None, sinks=None):
    """Each is (tokens, heads, width)."""
    repeats = query.shape[1] // key.shape[1]
    scores = query.transpose(0, 1) @ key.repeat_interleave(repeats, 1).permute(1, 2, 0) * scale
    if cap:
        scores = torch.tanh(scores / cap) * cap
    distance = torch.arange(len(query)).unsqueeze(1) - torch.arange(len(key))
    scores = scores.masked_fill((distance < 0) | (distance >= (window or len(key))), -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = torch.logaddexp(total, sinks.view(-1, 1, 1))
    return ((scores - total).exp() @ value.repeat_interleave(repeats, 1).transpose(0, 1)).transpose(0, 1).flatten(1)


def attention(self, query, key, value, *unused, **others):
    query = query.reshape(len(query), self.num_heads, -1)
    key, value = (each.reshape(len(query), self.num_kv_heads, -1) for each in (key, value))
    if self.kv_cache_dtype.startswith("fp8"):
        key = values.as_fp8(key, self._k_scale)
        value = values.as_fp8(value, self._v_scale)
    kernel = self.impl
    return causal(query, key, value, kernel.scale, self.sliding_window, kernel.logits_soft_cap, kernel.sinks)


def latent_attention(self, query, latent, rotary_key, *unused, **others):
    """Through the matrices that vLLM takes out of `kv_b_proj` for decoding."""
    key = torch.einsum("tl,hdl->thd", latent, self.W_UK_T)
    value = torch.einsum("tl,hld->thd", latent, self.W_UV)
    return causal(query, torch.cat([key, rotary_key.expand(-1, self.num_heads, -1)], -1), value, self.scale)


def gated_delta_net(mixed, beta, decay, result, name):
    layer = get_forward_context().no_compile_layers[gdn_attention._resolve_layer_name(name)]
    taps = layer.conv1d.weight
    mixed = F.silu(F.conv1d(mixed.t(), taps, padding=taps.shape[-1] - 1, groups=len(taps))[:, : len(mixed)]).t()
    query, key, value = mixed.unsqueeze(0).split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
    repeats = layer.num_v_heads // layer.num_k_heads
    query, key = (each.unflatten(-1, (layer.num_k_heads, -1)).repeat_interleave(repeats, 2) for each in (query, key))
    value = value.unflatten(-1, (layer.num_v_heads, -1))
    decay = -layer.A_log.exp() * F.softplus(decay + layer.dt_bias)
    gates = {"g": decay.unsqueeze(0), "beta": beta.sigmoid().unsqueeze(0)}
    options = {"initial_state": None, "output_final_state": False, "use_qk_l2norm_in_kernel": True}
    result.copy_(torch_recurrent_gated_delta_rule(query, key, value, **gates, **options)[0][0])


def install():
    Attention.forward = attention
    MLAAttention.forward = latent_attention
    gdn_attention.register_cpu_gdn_attention_ops()
    torch.ops.vllm.cpu_gdn_attention_core = gated_delta_net
    # Sparse attention picks every token of a prompt this short, so its indexer is loaded but not run.
    MultiHeadLatentAttentionWrapper.is_sparse = property(lambda self: False, lambda self, value: None)
    choose = CpuPlatform.get_attn_backend_cls

    def backend(selected_backend, attn_selector_config, **others):
        return choose(selected_backend, attn_selector_config._replace(use_sparse=False, kv_cache_dtype=None), **others)

    CpuPlatform.get_attn_backend_cls = staticmethod(backend)
