"""Changes to a checkpoint's raw tensors, which bring one tool's habits in line with another's."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from mxtensor._checkpoint.entries import Entry, Form
from mxtensor._checkpoint.schemes.base import Stored
from mxtensor._checkpoint.schemes.fp8 import FP8_DTYPES

# What ComfyUI's older files, Mistral and DeepSeek-V4 call the scales of an FP8 layer.
FP8_SCALE_NAMES = {
    "scale_weight": "weight_scale",
    "scale_input": "input_scale",
    "qscale_weight": "weight_scale",
    "qscale_act": "input_scale",
    "scale": "weight_scale_inv",
}


def changed(entry: Entry, form: Form, change: Callable[[Tensor], Tensor]) -> Entry:
    return Entry(form, lambda: change(entry.read()), entry.stored)


def viewed(entry: Entry, dtype: torch.dtype) -> Entry:
    """The same bytes as another dtype."""
    *rows, width = entry.form.shape or (1,)
    form = Form((*rows, width * entry.form.dtype.itemsize // dtype.itemsize), dtype)
    return changed(entry, form, lambda tensor: tensor.reshape(*rows, width).view(dtype))


def decoded(entry: Entry) -> Entry:
    if entry.form.format is None:
        return entry
    return changed(entry, Form(entry.form.shape, entry.form.dtype), lambda q: q.dequantize().contiguous())


def constant(value: float) -> Entry:
    """A scale that a layout implies, and does not store."""
    return Entry(Form((), torch.float32), partial(torch.tensor, value, dtype=torch.float32, device="cpu"))


def rename_fp8_scales(stored: Stored) -> None:
    """Gives them their usual names, whatever the layout, since such a file may come with no settings."""
    tensors = stored.unclaimed
    for module in stored.ending(".weight"):
        codes = tensors[f"{module}.weight"].form
        if codes.dtype not in FP8_DTYPES or len(codes.shape) < 2:
            continue
        for leaf, usual in FP8_SCALE_NAMES.items():
            name = f"{module}.{leaf}"
            # In a model that was cast as a whole, a float8 `scale` is a parameter like any other.
            if name in tensors and tensors[name].form.dtype not in FP8_DTYPES:
                if f"{module}.{usual}" in tensors:
                    raise ValueError(f"{stored.path} has both {name} and {module}.{usual}; remove the wrong one")
                tensors[f"{module}.{usual}"] = tensors.pop(name)
