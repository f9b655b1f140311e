"""Reading, writing and quantizing checkpoints."""

from mxtensor import _pickles
from mxtensor._checkpoint.loading import load
from mxtensor._checkpoint.quantizing import quantize_checkpoint
from mxtensor._checkpoint.report import CheckpointReport
from mxtensor._checkpoint.saving import save

__all__ = ["CheckpointReport", "load", "quantize_checkpoint", "save"]

_pickles.publish("mxtensor", globals())
