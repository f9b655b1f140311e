"""Training with block-scaled products. Parameters, optimizers and checkpoints stay as they are."""

from mxtensor import _pickles
from mxtensor._ops.training import PRODUCT_OPS
from mxtensor.training._convert import Report, convert, undo
from mxtensor.training._expert_parallel import Dispatched, Route, combine, dispatch, local_experts
from mxtensor.training._expert_parallel import Hop as _Hop  # noqa: F401
from mxtensor.training._fusion import Fusion as _Fusion  # noqa: F401
from mxtensor.training._held import Held as _Held  # noqa: F401
from mxtensor.training._held import held_forward as _held_forward  # noqa: F401
from mxtensor.training._intercept import converted_forward as _converted_forward  # noqa: F401
from mxtensor.training._intercept import replicate as _replicate  # noqa: F401
from mxtensor.training._monitor import monitor
from mxtensor.training._pack import pack
from mxtensor.training._products import grouped_mm, linear
from mxtensor.training._readings import Reading, Readings
from mxtensor.training._recipe import Recipe
from mxtensor.training._target import Target as _Target  # noqa: F401

__all__ = [
    "PRODUCT_OPS",
    "Dispatched",
    "Reading",
    "Readings",
    "Recipe",
    "Report",
    "Route",
    "combine",
    "convert",
    "dispatch",
    "grouped_mm",
    "linear",
    "local_experts",
    "monitor",
    "pack",
    "undo",
]

# The underscored names are what converted models and routes hold, and so what their pickles name.
_pickles.publish(__name__, globals())
