"""MXFP4 and NVFP4 tensors in GGUF files. The codes and scales are the standard ones, in another order."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mxtensor._checkpoint.entries import Form, canonical_parts, check_finite
from mxtensor._checkpoint.schemes.base import decode
from mxtensor._extras import require
from mxtensor._formats import MXFP4, NVFP4, Format
from mxtensor._layouts import pack_codes, unpack_codes
from mxtensor._ops.library import check_float
from mxtensor._tensor import BlockScaledTensor

__all__ = ["add_tensor", "read_tensors"]

_BLOCKS_PER_GROUP = {MXFP4: 1, NVFP4: 4}  # A group holds its blocks' scales, and then their elements.
_SCALES = ("scale", "input_scale")  # The tensors beside one that has a global scale.
_FORMATS = {format.name.upper(): format for format in _BLOCKS_PER_GROUP}


def add_tensor(writer: Any, name: str, q: BlockScaledTensor) -> None:
    """Adds a packed tensor to a GGUF file, with NVFP4's global and input scales as tensors beside it.

    Args:
        writer: A `gguf.GGUFWriter`.
        name: The tensor's name in the file, such as "blk.0.ffn_up.weight".
        q: MXFP4 or NVFP4, blocked along its last axis, whose length is a multiple of 32 or 64 respectively.
    """
    gguf = require("gguf", "gguf")
    if not isinstance(q, BlockScaledTensor) or q.format not in _BLOCKS_PER_GROUP:
        found = q.format if isinstance(q, BlockScaledTensor) else "not packed"
        raise ValueError(f"GGUF holds mxfp4 and nvfp4, but {name} is {found}; quantize it to one of them")
    blocks, block = _BLOCKS_PER_GROUP[q.format], q.format.block
    if q.axis != q.dim() - 1 or q.shape[-1] % (blocks * block):
        raise ValueError(
            f"GGUF's {q.format} runs along the last axis in groups of {blocks * block}, but {name} has "
            f"{q.shape[q.axis]} values along axis {q.axis}; transpose or pad it"
        )
    check_finite(name, q)
    parts = canonical_parts(q).map(Tensor.cpu)
    scales = {
        _beside(name, role): _per_matrix(name, part)
        for role, part in zip(_SCALES, (parts.global_scale, parts.input_scale), strict=True)
        if part is not None
    }
    # Byte j of a block holds element j, and above it the element half a block later.
    halves = unpack_codes(parts.data, 4).unflatten(-1, (-1, 2, block // 2))
    data = pack_codes(halves.transpose(-2, -1).flatten(-3), 4)
    groups = [parts.scale.unflatten(-1, (-1, blocks)), data.unflatten(-1, (-1, blocks * block // 2))]
    kind = gguf.GGMLQuantizationType[q.format.name.upper()]
    writer.add_tensor(name, torch.cat(groups, -1).flatten(-2).numpy(), raw_dtype=kind)
    for scale_name, scale in scales.items():
        writer.add_tensor(scale_name, scale.numpy())


def read_tensors(path: str | os.PathLike[str], dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """A GGUF file's tensors by name. MXFP4 and NVFP4 stay packed.

    Args:
        path: The file.
        dtype: That of the packed tensors, and what other quantized types are decoded to.
    """
    gguf = require("gguf", "gguf")
    check_float(dtype, "dtype")
    try:
        reader = gguf.GGUFReader(Path(path).expanduser())
    except (ValueError, IndexError) as error:
        raise ValueError(f"{path} is not a whole GGUF file ({error}); download it again") from error
    stored = {tensor.name: tensor for tensor in reader.tensors}
    packed = {
        name: _read_packed(name, _FORMATS[tensor.tensor_type.name], stored, dtype)
        for name, tensor in stored.items()
        if tensor.tensor_type.name in _FORMATS
    }
    used = {_beside(name, role) for name, q in packed.items() if q.format.has_global_scale for role in _SCALES}
    return {
        name: packed[name] if name in packed else _read_dense(gguf, tensor, dtype)
        for name, tensor in stored.items()
        if name not in used
    }


def _beside(name: str, role: str) -> str:
    return f"{name.removesuffix('.weight')}.{role}"


def _per_matrix(name: str, per_row: Tensor) -> Tensor:
    by_matrix = per_row.reshape(-1, per_row.shape[-2] if per_row.dim() > 1 else 1)
    if (by_matrix != by_matrix[:, :1]).any():
        raise ValueError(f"GGUF stores one global scale for a matrix, but that of {name} varies by row; split it")
    return by_matrix[:, 0].contiguous()


def _read_dense(gguf: Any, tensor: Any, dtype: torch.dtype) -> Tensor:
    if tensor.data.dtype.name != "uint8":  # A type that NumPy has.
        return torch.tensor(tensor.data)
    decoded = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
    return decoded.to(torch.bfloat16 if tensor.tensor_type.name == "BF16" else dtype)


def _read_packed(name: str, format: Format, stored: Mapping[str, Any], dtype: torch.dtype) -> BlockScaledTensor:
    blocks, half = _BLOCKS_PER_GROUP[format], format.block // 2
    shape = tuple(reversed(stored[name].shape.tolist()))
    groups = torch.tensor(stored[name].data).reshape(*shape[:-1], -1, blocks * (1 + half))
    codes = unpack_codes(groups[..., blocks:].flatten(-2), 4).unflatten(-1, (-1, half, 2))
    data, scale = pack_codes(codes.transpose(-2, -1).flatten(-3), 4), groups[..., :blocks].contiguous()

    global_scale = input_scale = None
    if format.has_global_scale:
        beside = (stored.get(_beside(name, role)) for role in _SCALES)
        global_scale, input_scale = (None if tensor is None else torch.tensor(tensor.data) for tensor in beside)
        global_scale = torch.ones(()) if global_scale is None else global_scale
        scale = scale.masked_fill(scale == format.scale.nan_code, 0)  # GGUF decodes that code as zero.
    form = Form(shape, dtype, format, len(shape) - 1, None if input_scale is None else format, input_scale is not None)
    return decode(name, form, data, scale, global_scale, input_scale)
