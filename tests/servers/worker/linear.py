"""Stand-ins for the kernels of linear layers. MX activations stay dense, as they do in vLLM's Marlin kernels."""

from types import SimpleNamespace

import torch.nn.functional as F

from tests.servers.worker import values


class Kernel:
    """`decode` gives a layer's weight as (out, in), and `round_inputs` what is multiplied by it."""

    def __init__(self, decode, round_inputs=lambda layer, x: x):
        self.decode = decode
        self.round_inputs = round_inputs
        self.config = SimpleNamespace()

    def input_quant_key(self):
        return None

    def process_weights_after_loading(self, layer):
        layer.decoders = [lambda: self.decode(layer)]

    def apply_weights(self, layer, x, bias=None):
        return F.linear(self.round_inputs(layer, x), self.decode(layer), bias)


def nvfp4(use_a16=False, **unused):
    def decode(layer):
        return values.in_blocks(layer.weight, layer.weight_scale) * layer.weight_global_scale

    if use_a16:
        return Kernel(decode)
    return Kernel(decode, lambda layer, x: values.as_nvfp4(x, layer.input_global_scale_inv))


def mx(**unused):
    return Kernel(lambda layer: values.in_blocks(layer.weight, layer.weight_scale))


def fp8_weights(weight_quant_key, **unused):
    if tuple(weight_quant_key.scale.group_shape) == (values.TILE, values.TILE):
        return Kernel(lambda layer: values.in_tiles(layer.weight, layer.weight_scale))
    return Kernel(lambda layer: layer.weight.t().float() * layer.weight_scale.reshape(-1, 1))  # Held as (in, out).


def fp8(activation_quant_key, weight_quant_key, **unused):
    scale = activation_quant_key.scale
    group = scale.group_shape.col if scale.group_shape.is_per_group() else None

    def round_inputs(layer, x):
        return values.as_fp8(x, layer.input_scale if scale.static else None, group)

    return Kernel(fp8_weights(weight_quant_key).decode, round_inputs)


def dense(layer, remove_weight):
    layer.cpu_linear = F.linear


STAND_INS = {
    "init_nvfp4_linear_kernel": nvfp4,
    "init_mxfp4_linear_kernel": mx,
    "init_mxfp8_linear_kernel": mx,
    "init_fp8_linear_kernel": fp8,
    "init_wfp8_a16_linear_kernel": fp8_weights,
    "dispatch_cpu_unquantized_gemm": dense,
    "scaled_fp8_quant": values.fp8_codes,
}
