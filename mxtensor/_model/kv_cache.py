"""Where a loaded model keeps its checkpoint's KV cache scales. It computes without them, and saves them again."""

from torch import nn

HELD_SCALES = "_mxtensor_cache_scales"  # An attribute of each attention layer.


def drop_cache_scales(model: nn.Module) -> bool:
    """They were measured on weights that are about to change. Tells whether there were any."""
    dropped = [vars(module).pop(HELD_SCALES, None) for module in model.modules()]
    return any(scales is not None for scales in dropped)
