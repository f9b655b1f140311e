"""A stand-in for the kernels of routed experts, which gets the scales and biases that vLLM hands to those."""

from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.nvfp4 import NvFp4MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend

from tests.servers.worker import values

ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
}


def activated(hidden, kind):
    if kind == "swigluoai":
        gate = hidden[:, 0::2].clamp(max=7)
        return gate * torch.sigmoid(1.702 * gate) * (hidden[:, 1::2].clamp(-7, 7) + 1)
    if kind.endswith("_no_mul"):
        return ACTIVATIONS[kind.removesuffix("_no_mul")](hidden)
    gate, up = hidden.chunk(2, -1)
    return ACTIVATIONS[kind](gate) * up


class Product:
    """One of an expert's two products. The descriptions are vLLM's, of the weights and of their inputs."""

    def __init__(self, data, weights, inputs, rounds_inputs):
        self.inputs = inputs if rounds_inputs else None
        self.bias = weights.bias
        self.data = data
        self.weights = weights

    def matrix(self, expert):
        """Decoded at each use, or a real model would take gigabytes."""
        data = self.data[expert]
        weights = self.weights
        if weights.scale is None:
            return data
        scale = weights.scale[expert]
        if scale.dtype == torch.float8_e4m3fn:
            return values.in_blocks(data, scale) * weights.alpha_or_gscale.flatten()[expert]
        if scale.dtype == torch.uint8:
            return values.in_blocks(data, scale)
        if weights.shape is not None and tuple(weights.shape) == (values.TILE, values.TILE):
            return values.in_tiles(data, scale)
        return data.float() * scale.reshape(-1, 1)

    def __call__(self, x, expert):
        inputs = self.inputs
        if inputs is not None and inputs.dtype == "nvfp4":
            x = values.as_nvfp4(x, inputs.alpha_or_gscale)
        elif inputs is not None:
            is_grouped = inputs.shape is not None and inputs.shape.col > 1
            x = values.as_fp8(x, inputs.scale, inputs.shape.col if is_grouped else None)
        return F.linear(x, self.matrix(expert), None if self.bias is None else self.bias[expert].float())


class Kernel:
    is_monolithic = False
    can_overlap_shared_experts = False
    consumes_expert_mask = False

    def __init__(self, experts_cls, moe_quant_config=None, quant_config=None, **unused):
        self.config = moe_quant_config or quant_config
        self.rounds_inputs = getattr(experts_cls, "rounds_inputs", False)
        self.fused_experts = self
        self.prepare_finalize = SimpleNamespace(topk_indices_dtype=lambda: None)

    def output_is_reduced(self):
        return False

    def keep_constants(self, layer):
        pass

    def process_weights_after_loading(self, layer):
        config = self.config
        self.first = Product(layer.w13_weight, config._w1, config._a1, self.rounds_inputs)
        self.second = Product(layer.w2_weight, config._w2, config._a2, self.rounds_inputs)
        if config._w1.scale is not None:
            products = self.first, self.second
            layer.decoders = [partial(each.matrix, expert) for each in products for expert in range(len(each.data))]

    def apply(self, hidden_states, w1, w2, topk_weights, topk_ids, activation, apply_router_weight_on_input, **unused):
        result = torch.zeros_like(hidden_states)
        for expert in range(len(w1)):
            tokens, slots = torch.where(topk_ids == expert)
            share = topk_weights[tokens, slots].unsqueeze(1)
            before, after = (share, 1) if apply_router_weight_on_input else (1, share)
            if len(tokens):
                hidden = activated(self.first(hidden_states[tokens] * before, expert), activation.value)
                result[tokens] += self.second(hidden, expert) * after
        return result


def choosing(backend):
    def select(*unused, activation_key=None, **others):
        return backend, SimpleNamespace(is_monolithic=lambda: False, rounds_inputs=activation_key is not None)

    return select


def unchanged(*names):
    """In place of a function that rearranges tensors for a kernel."""
    return lambda *unused, **given: tuple(given[name] for name in names)


STAND_INS = {
    "select_nvfp4_moe_backend": choosing(NvFp4MoeBackend.EMULATION),
    "select_mxfp4_moe_backend": choosing(Mxfp4MoeBackend.CPU),
    "select_mxfp8_moe_backend": choosing(Fp8MoeBackend.TRITON),
    "select_fp8_moe_backend": choosing(Fp8MoeBackend.TRITON),
    "select_unquantized_moe_backend": choosing(UnquantizedMoeBackend.CPU),
    **{f"make_{kind}_moe_kernel": Kernel for kind in ("nvfp4", "mxfp4", "fp8", "unquantized")},
    "prepare_moe_fp4_layer_for_marlin": unchanged(),
    "convert_to_unquantized_kernel_format": unchanged("w13_weight", "w2_weight"),
    "convert_to_fp8_moe_kernel_format": unchanged("w13", "w2", "w13_scale", "w2_scale"),
    "convert_gpt_oss_weight_to_mxfp4_moe_kernel_format": unchanged(
        "w13_weight", "w2_weight", "w13_weight_scale", "w2_weight_scale", "w13_bias", "w2_bias"
    ),
}
