"""Private torch names, kept in one place since a release may change them. One test probes each."""

from __future__ import annotations

from typing import Any

import torch


def current_device() -> int:
    return torch._C._cuda_getDevice()


def current_stream(index: int) -> int:
    # The public call builds a Stream object, which takes longer than a launch.
    return torch._C._cuda_getCurrentRawStream(index)


def reserved_processors() -> int:
    """torch's SM carve-out: how many processors a product leaves free, so that communication can overlap it."""
    return torch._C._get_sm_carveout_experimental() or 0


def constant_when_compiled(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without importing the compiler: it is run rather than traced."""
    function._dynamo_marked_constant = True
    return function
