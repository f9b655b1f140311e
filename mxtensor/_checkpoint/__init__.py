"""Reading, writing and quantizing checkpoints."""

from mxtensor._checkpoint.loading import load
from mxtensor._checkpoint.quantizing import quantize_checkpoint
from mxtensor._checkpoint.saving import save

__all__ = ["load", "quantize_checkpoint", "save"]
