"""The operator that rounds under given scales. It is one so that a compiler cannot move its roundings."""

import torch
from torch import Tensor

from mxtensor._backends.reference.casts import quantize_under
from mxtensor._formats import Format
from mxtensor._layouts import empty_parts
from mxtensor._ops import library

# The values that are rounded at once. It takes a dozen passes, which on a CPU should stay in the cache.
PANEL_VALUES = {"cpu": 1 << 16}
PANEL_VALUES_ELSEWHERE = 1 << 25


def _empty_outputs(x: Tensor, scale: Tensor, global_scale: Tensor | None, name: str) -> tuple[Tensor, Tensor]:
    format = Format.named(name)
    library.check_float(x.dtype, "a tensor to quantize")
    outputs = empty_parts(format, x.shape[:-1], x.shape[-1], x.device)
    library.check_packed(outputs[0], scale, global_scale, format, x.shape[-1])
    return outputs


def _quantize_held(x: Tensor, scale: Tensor, global_scale: Tensor | None, name: str) -> tuple[Tensor, Tensor]:
    outputs = _empty_outputs(x, scale, global_scale, name)
    data, grown, rows, held = (part.flatten(0, -2) for part in (*outputs, x, scale))
    step = max(PANEL_VALUES.get(x.device.type, PANEL_VALUES_ELSEWHERE) // max(x.shape[-1], 1), 1)
    outer = None if global_scale is None else global_scale.flatten(0, -2)
    with torch.autocast(x.device.type, enabled=False):
        for start in range(0, len(rows) if x.numel() else 0, step):
            panel = slice(start, start + step)
            own = None if outer is None else outer[panel]
            data[panel], grown[panel] = quantize_under(rows[panel], Format.named(name), held[panel], own)
    return outputs


quantize_held = library.define(
    "quantize_held(Tensor x, Tensor scale, Tensor? global_scale, str format) -> (Tensor, Tensor)",
    _quantize_held,
    _empty_outputs,
)
