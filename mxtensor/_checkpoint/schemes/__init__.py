"""How each family of checkpoints names and stores packed weights."""

from mxtensor._checkpoint.schemes.base import Layout, Stored
from mxtensor._checkpoint.schemes.compressed_tensors import CompressedTensors
from mxtensor._checkpoint.schemes.fp8 import BlockFP8
from mxtensor._checkpoint.schemes.gpt_oss import GptOss
from mxtensor._checkpoint.schemes.modelopt import ModelOpt
from mxtensor._checkpoint.schemes.native import Native
from mxtensor._checkpoint.schemes.quark import Quark
from mxtensor._checkpoint.schemes.torchao import TorchAO

WRITABLE = {layout.name: layout for layout in (CompressedTensors(), ModelOpt(), GptOss(), Native())}
BY_METHOD = {layout.method: layout for layout in (*WRITABLE.values(), Quark(), TorchAO(), BlockFP8())}


def writable_layouts(name: str | None) -> list[Layout]:
    """The layouts to try in turn: the one that was asked for, or else the usual one and then ours."""
    return [writable_layout(each) for each in ([CompressedTensors.name, Native.name] if name is None else [name])]


def writable_layout(name: str) -> Layout:
    key = str(name).lower().replace("_", "-")
    if key not in WRITABLE:
        raise ValueError(f"cannot write the layout {name!r}; choose from {', '.join(WRITABLE)}")
    return WRITABLE[key]


def detect_layout(stored: Stored) -> Layout:
    for key, method in (("mxtensor", "mxtensor"), ("tensor_names", "torchao")):  # These need no config.json.
        if any(key in metadata for metadata in stored.metadata):
            return BY_METHOD[method]
    if not stored.settings:
        return Layout()
    method = str(stored.settings.get("quant_method")).lower().replace("_", "-")
    if method not in BY_METHOD:
        raise ValueError(
            f"{stored.path} is quantized with {method!r}, and mxtensor reads {', '.join(BY_METHOD)}; "
            "start from the original model"
        )
    return BY_METHOD[method]
