"""A converter that makes a torchtitan model train in a block-scaled format."""

from mxtensor._extras import require

try:
    require("torchtitan.config.transform", "torchtitan")
except ImportError as error:
    raise ImportError(f"mxtensor's converter is for torchtitan 0.4, on torch 2.15 or later: {error}") from error

from mxtensor.integrations.torchtitan._converter import MXTensorConverter

__all__ = ["MXTensorConverter"]
