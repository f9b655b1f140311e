"""A config for `torchao.quantization.quantize_`, and lossless conversion to and from torchao's tensors."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torchao.core.config import AOBaseConfig
from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor
from torchao.quantization.transform_module import register_quantize_module_handler

from mxtensor import _layouts
from mxtensor._formats import FORMATS, NVFP4, Format, resolve_rule
from mxtensor._quantization.convert import carry_out
from mxtensor._quantization.plan import Request, plan
from mxtensor._tensor import BlockScaledTensor, from_parts, with_activations
from mxtensor._tensor.base import compact_scale

__all__ = ["MXTensorConfig", "from_torchao", "to_torchao"]

_ELEMENTS: dict[str, object] = {
    "mxfp8": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxfp6_e2m3": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
    "mxfp4": torch.float4_e2m1fn_x2,
}
_FORMATS = {element: FORMATS[name] for name, element in _ELEMENTS.items()}


@dataclass
class MXTensorConfig(AOBaseConfig):
    """Makes `quantize_` pack each chosen layer's weight as `mxtensor.convert` would pack that layer alone.

    `scale_rule` replaces the rule of the format's default method.
    """

    format: str = "nvfp4"
    activations: str | None = None
    scale_rule: str | None = None

    def __post_init__(self) -> None:
        self.format = Format.named(self.format).name
        self.activations = None if self.activations is None else Format.named(self.activations).name
        resolve_rule(Format.named(self.format), self.scale_rule)


@register_quantize_module_handler(MXTensorConfig)
def _pack_module(module: nn.Module, config: MXTensorConfig, *, parameter_name: str = "weight") -> nn.Module:
    layer = parameter_name.removesuffix(".weight")
    planned = plan(module, Request(config.format, config.activations, include=lambda name: name == layer))
    for job in planned.jobs:
        job.asked_rule = config.scale_rule and resolve_rule(job.format, config.scale_rule)
    report = carry_out(module, planned)
    if parameter_name in report.skipped:
        reason = report.skipped[parameter_name]
        warnings.warn(f"quantize_ left a {type(module).__name__}'s {parameter_name} as it is: {reason}", stacklevel=2)
    elif not report.converted:
        raise ValueError(
            f"{type(module).__name__} has no matrix named {parameter_name!r}; narrow quantize_'s filter_fn"
        )
    return module


def from_torchao(tensor: Any) -> BlockScaledTensor:
    """A packed tensor with the same codes and scales as `tensor`, torchao's `MXTensor` or `NVFP4Tensor`."""
    if not isinstance(tensor, (mx_tensor.MXTensor, nvfp4_tensor.NVFP4Tensor)):
        raise TypeError(f"from_torchao takes torchao's MXTensor or NVFP4Tensor, not {type(tensor).__name__}")
    two_level = isinstance(tensor, nvfp4_tensor.NVFP4Tensor)
    format = NVFP4 if two_level else _FORMATS[tensor.elem_dtype]
    if tensor.block_size != format.block:
        raise ValueError(
            f"{format} has blocks of {format.block}, not {tensor.block_size}; dequantize and quantize again"
        )
    data, scale = tensor.qdata.view(torch.uint8), tensor.scale.view(torch.uint8)
    transposed = data.dim() > 1 and data.stride(-2) < data.stride(-1)
    if transposed:
        data, scale = data.mT, scale.mT
    if format.element.bits == 6:  # torchao keeps a byte for each code.
        data = _layouts.pack_codes(data, 6)
    shape = (*data.shape[:-1], data.shape[-1] // _layouts.row_bytes(format, format.block))
    if tensor.is_swizzled_scales:
        scale = _unswizzled(scale, shape)
    global_scale = tensor.per_tensor_scale if two_level else None
    q = from_parts(data, scale.reshape(shape), global_scale, format, dtype=tensor.dtype)
    if tensor.act_quant_kwargs is not None:
        activations = format if two_level else _FORMATS[tensor.act_quant_kwargs.elem_dtype]
        q = with_activations(q, activations, tensor.act_per_tensor_scale if two_level else None)
    return q.mT if transposed else q  # type: ignore[return-value]


def _unswizzled(scale: Tensor, shape: tuple[int, ...]) -> Tensor:
    # torchao swizzles a stack as one tall matrix.
    return _layouts.unswizzle_scales(scale.flatten(), torch.Size(shape[:-1]).numel(), shape[-1])


def to_torchao(q: BlockScaledTensor) -> Tensor:
    """torchao's tensor with the same codes and scales as `q`. It raises for what torchao cannot hold."""
    if not isinstance(q, BlockScaledTensor):
        raise TypeError(f"to_torchao takes a packed tensor from mxtensor.quantize, not {type(q).__name__}")
    if not q.format.has_global_scale:
        _element(q.format)  # It raises for a format that torchao lacks.
    if q.dim() < 2 or q.axis < q.dim() - 2 or q.shape[q.axis] % q.format.block:
        raise ValueError(
            f"torchao needs whole blocks of {q.format.block} along one of a matrix's two axes, "
            f"but this is {q}; pad it before quantizing"
        )
    if q.axis == q.dim() - 2:
        theirs = to_torchao(q.mT)  # type: ignore[arg-type]
        if q.dim() == 2:
            return theirs.t()
        if not q.format.has_global_scale:
            raise ValueError("torchao cannot transpose a stack of MX matrices; convert q.mT instead")
        return theirs.transpose(-2, -1)
    q = q._arranged(_layouts.CANONICAL)
    return _to_nvfp4(q) if q.format.has_global_scale else _to_mx(q)


def _element(format: Format) -> object:
    if format.name not in _ELEMENTS:
        raise ValueError(f"torchao's MXTensor has no {format}; choose from {', '.join(_ELEMENTS)}")
    return _ELEMENTS[format.name]


def _to_mx(q: BlockScaledTensor) -> Tensor:
    data = _layouts.unpack_codes(q.qdata, 6) if q.format.element.bits == 6 else q.qdata.contiguous()
    activations = q.activations and mx_tensor.QuantizeTensorToMXKwargs(
        _element(q.activations), scaling_mode=mx_tensor.ScaleCalculationMode(q.activations.default_rule)
    )
    emulated = mx_tensor.KernelPreference.EMULATED
    return mx_tensor.MXTensor(data, q.scale.contiguous(), _element(q.format), 32, q.dtype, emulated, activations, False)


def _to_nvfp4(q: BlockScaledTensor) -> Tensor:
    scales = q.global_scale, compact_scale(q._input_scale, q.axis)
    if any(scale is not None and scale.dim() and (scale.dim() != 3 or scale.shape[1] != 1) for scale in scales):
        raise ValueError(
            "torchao holds one global scale for each matrix, but these rows differ; convert each part alone"
        )
    if q.activations not in (None, q.format):
        raise ValueError(
            f"torchao cannot multiply {q.format} weights by {q.activations} activations; convert without them"
        )
    activations = q.activations and nvfp4_tensor.QuantizeTensorToNVFP4Kwargs(
        use_dynamic_per_tensor_scale=scales[1] is None
    )
    data, scale = q.qdata.contiguous(), q.scale.contiguous()
    return nvfp4_tensor.NVFP4Tensor(data, scale, 16, q.dtype, *scales, act_quant_kwargs=activations)
