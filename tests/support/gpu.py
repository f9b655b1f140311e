"""Marks the tests that need a card, and lets the others pose as one."""

import warnings
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch

from mxtensor._backends.interface import DESCRIPTIONS
from mxtensor._backends.selection import forget_choices
from tests.support.ahead_of_time import CARDS

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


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
