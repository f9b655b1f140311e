"""Ways to prove which path ran."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.numerics import is_packed


class OperatorCalls(TorchDispatchMode):
    """Counts the mxtensor operators that run, and the values that dequantize produces."""

    def __init__(self):
        super().__init__()
        self.counts, self.decoded = Counter(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(map(is_packed, torch.utils._pytree.tree_leaves((args, kwargs)))):
            return NotImplemented  # The tensor goes first, and its own calls come back here.
        result = func(*args, **(kwargs or {}))
        if func.namespace == "mxtensor":
            self.counts[func.overloadpacket.__name__] += 1
            self.decoded += result.numel() if func is torch.ops.mxtensor.dequantize.default else 0
        return result
