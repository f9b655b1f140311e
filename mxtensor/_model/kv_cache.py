"""Where a loaded model keeps its checkpoint's KV cache scales. It computes without them, and saves them again."""

from torch import nn

HELD_SCALES = "_mxtensor_cache_scales"  # An attribute of each attention layer.


def without_cache_scales(model: nn.Module) -> dict[str, str]:
    """Drops them, as the weights that they were measured on change. Gives a report's note, if there were any."""
    dropped = [vars(module).pop(HELD_SCALES, None) for module in model.modules()]
    if all(scales is None for scales in dropped):
        return {}
    return {"KV cache": "the scales that the model was loaded with were for other weights, and will not be saved"}
