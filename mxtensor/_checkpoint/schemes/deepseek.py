"""`quant_method` fp8 and mxfp8: DeepSeek's FP8 tiles, which fp8.py reads, and what later models store beside them."""

from dataclasses import replace

import torch
from torch import Tensor

from mxtensor._checkpoint.entries import Entry, Form
from mxtensor._checkpoint.schemes.base import Field, Layout, Stored, decode
from mxtensor._checkpoint.schemes.modelopt import ModelOpt
from mxtensor._checkpoint.schemes.raw import viewed
from mxtensor._formats import FP8, FP8_BLOCK, MXFP4, MXFP8, Format
from mxtensor._layouts import divide_up

SCALE = "_scale_inv"  # Despite its name it is a multiplier.
EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)


class DeepSeek(Layout):
    name = method = "fp8"
    usual_tile = FP8_BLOCK.block_shape

    def read(self, stored: Stored) -> dict[str, Entry]:
        tensors = stored.unclaimed
        for module in stored.ending(".scale"):  # DeepSeek-V4 holds its experts as MXFP4 in signed bytes.
            if f"{module}.weight" in tensors and tensors[f"{module}.weight"].form.dtype == torch.int8:
                tensors[f"{module}.weight{SCALE}"] = tensors.pop(f"{module}.scale")
        entries = {}
        for name in stored.ending(SCALE):
            if (entry := self._block_scaled(stored, name)) is not None:
                entries[name] = entry
            elif tensors[name + SCALE].form.dtype == torch.uint8:
                tensors[name + SCALE] = viewed(tensors[name + SCALE], torch.float8_e8m0fnu)
        return entries | _requantized(stored)

    def _block_scaled(self, stored: Stored, name: str) -> Entry | None:
        """Claims a weight that is MXFP4 or MXFP8."""
        if name not in stored.unclaimed or len((codes := stored.unclaimed[name].form).shape) < 2:
            return None
        *rows, width = codes.shape
        if codes.dtype == torch.int8:
            return _entry(stored, name, Form((*rows, 2 * width), stored.dtype, MXFP4, len(rows)), 1)
        height, length = stored.settings.get("weight_block_size") or self.usual_tile
        has_exponents = stored.unclaimed[name + SCALE].form.dtype in EXPONENTS
        if codes.dtype != MXFP8.element.dtype or not has_exponents or length != MXFP8.block or height < 1:
            return None
        if height > 1 and not stored.keeps_fp8:
            return None
        activations = MXFP8 if _is_dynamic(stored) else None
        return _entry(stored, name, Form(codes.shape, stored.dtype, MXFP8, len(rows), activations), height)

    def fp8_activations(self, stored: Stored, module: str, format: Format) -> Format | None:
        if not _is_dynamic(stored):
            return None
        return FP8_BLOCK if format == FP8_BLOCK else FP8


class MiniMax(DeepSeek):
    name = method = "mxfp8"
    usual_tile = MXFP8.block_shape


def _is_dynamic(stored: Stored) -> bool:
    return stored.settings.get("activation_scheme", "dynamic") == "dynamic"


def _entry(stored: Stored, name: str, form: Form, height: int) -> Entry:
    """`height` rows share their scales."""
    *stack, rows, blocks = form.parts()["scale"].shape
    codes = stored.claim(name, name)
    grid = Form((*stack, divide_up(rows, height), blocks), torch.uint8)
    scales = stored.claim_field(Field(name + SCALE, grid), name)

    def read() -> Tensor:
        scale = scales.read().view(torch.uint8).reshape(grid.shape)
        for_each_row = scale[..., torch.arange(rows, device="cpu") // height, :]
        return decode(f"{name} in {stored.path}", form, codes.read(), for_each_row)

    return Entry(form, read, codes.stored + scales.stored)


def _requantized(stored: Stored) -> dict[str, Entry]:
    """NVIDIA's releases of DeepSeek-V4 keep this method, and have ModelOpt's NVFP4 for most experts."""
    algorithm = stored.settings.get("quant_algo") or stored.settings.get("moe_quant_algo")
    if not algorithm:
        return {}
    return ModelOpt().read(replace(stored, settings=stored.settings | {"quant_algo": algorithm}))
