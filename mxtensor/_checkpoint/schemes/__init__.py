"""How each family of checkpoints names and stores packed weights."""

from mxtensor._checkpoint.schemes.autoround import AutoRound
from mxtensor._checkpoint.schemes.base import Layout, Stored
from mxtensor._checkpoint.schemes.comfyui import ComfyUI, has_marked_layers
from mxtensor._checkpoint.schemes.compressed_tensors import CompressedTensors
from mxtensor._checkpoint.schemes.deepseek import DeepSeek, MiniMax
from mxtensor._checkpoint.schemes.gpt_oss import GptOss
from mxtensor._checkpoint.schemes.mlx import MLX, drop_stale_settings
from mxtensor._checkpoint.schemes.modelopt import ModelOpt
from mxtensor._checkpoint.schemes.native import Native
from mxtensor._checkpoint.schemes.quark import Quark
from mxtensor._checkpoint.schemes.swizzled import LAYERS_KEY, PreparedModelOpt, header_settings
from mxtensor._checkpoint.schemes.torchao import TorchAO

WRITABLE = {layout.name: layout for layout in (CompressedTensors(), ModelOpt(), GptOss(), ComfyUI(), Native())}
READ_ONLY = (Quark(), TorchAO(), DeepSeek(), MiniMax(), AutoRound(), MLX())
BY_METHOD = {layout.method: layout for layout in (*WRITABLE.values(), *READ_ONLY)}
SPELLINGS = {"deepseek-v4-fp8": DeepSeek.method, "intel/auto-round": AutoRound.method}


def writable_layouts(name: str | None) -> list[Layout]:
    """The layouts to try in turn: the one that was asked for, or else the usual one and then ours."""
    return [writable_layout(each) for each in ([CompressedTensors.name, Native.name] if name is None else [name])]


def writable_layout(name: str) -> Layout:
    key = str(name).lower().replace("_", "-")
    if key not in WRITABLE:
        raise ValueError(f"cannot write the layout {name!r}; choose from {', '.join(WRITABLE)}")
    return WRITABLE[key]


def detect_layout(stored: Stored) -> Layout:
    drop_stale_settings(stored)
    for key, method in (("mxtensor", "mxtensor"), ("tensor_names", "torchao")):  # These need no config.json.
        if any(key in metadata for metadata in stored.metadata):
            return BY_METHOD[method]
    method = str(stored.settings.get("quant_method")).lower().replace("_", "-")
    method = SPELLINGS.get(method, method)
    if (layout := _single_file_layout(stored, method)) is not None:
        return layout
    if not stored.settings:
        return Layout()
    if method not in BY_METHOD:
        raise ValueError(
            f"{stored.path} is quantized with {method!r}, and mxtensor reads {', '.join(BY_METHOD)}; "
            "start from the original model"
        )
    return BY_METHOD[method]


def _single_file_layout(stored: Stored, method: str) -> Layout | None:
    """These mark the file itself. ModelOpt and ComfyUI's tools write the same mark, and order nibbles differently."""
    if has_marked_layers(stored) or method == ComfyUI.method:
        return BY_METHOD[ComfyUI.method]
    lists_layers = any(LAYERS_KEY in metadata for metadata in stored.metadata)
    if header_settings(stored) and (method == ModelOpt.method or not stored.settings):
        return PreparedModelOpt()
    if lists_layers:
        return PreparedModelOpt() if method == ModelOpt.method else BY_METHOD[ComfyUI.method]
    return None
