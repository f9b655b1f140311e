"""Training with block-scaled products. Parameters, optimizers and checkpoints stay as they are."""

from mxtensor.training._convert import convert, undo
from mxtensor.training._expert_parallel import combine, dispatch, local_experts
from mxtensor.training._products import grouped_mm, linear
from mxtensor.training._recipe import Recipe

__all__ = ["Recipe", "combine", "convert", "dispatch", "grouped_mm", "linear", "local_experts", "undo"]
