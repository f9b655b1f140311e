"""Descriptions of the cards that we target, and ways to test for them without one."""

import warnings
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch

from mxtensor._backends.interface import DESCRIPTIONS, Device
from mxtensor._backends.selection import forget_choices

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

CARDS = {
    arch: Device("cuda", 0, arch, processors, kilobytes * 1024)
    for arch, processors, kilobytes in [
        ("sm_80", 108, 163),
        ("sm_89", 128, 99),
        ("sm_90", 132, 227),
        ("sm_100", 148, 227),
        ("sm_120", 170, 99),
        ("gfx942", 304, 64),
        ("gfx950", 256, 160),
    ]
}


@contextmanager
def no_fallback():
    """A kernel that fails its first-use check fails the test, instead of handing over to the next."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=r"\S+ failed on ", category=RuntimeWarning)
        yield


@contextmanager
def posing_as(arch, device="cpu"):
    """Selection takes tensors on `device` to be on that card."""
    description = replace(CARDS[arch], type=device)
    places = torch.device(device), torch.device(device, 0)
    forget_choices()
    try:
        with mock.patch.dict(DESCRIPTIONS, dict.fromkeys(places, description)):
            yield description
    finally:
        forget_choices()
