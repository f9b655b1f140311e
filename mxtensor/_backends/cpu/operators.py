"""Hands the frozen operators' CPU calls straight to the core. kernels/cpu/operators.cpp is the other side."""

from __future__ import annotations

import ctypes
import struct

from mxtensor import _compat
from mxtensor._backends.cpu import core
from mxtensor._formats import FORMATS

FORMAT_FACTS = struct.Struct("7q")

_registered: list[ctypes.CDLL] = []
_are_enabled = False


def register() -> None:
    """Once all those operators are defined. Without a core, or torch's C interface, they keep running in Python."""
    found, libtorch = core.find(), core.libtorch()
    if isinstance(found, str) or libtorch is None:
        return
    for code, format in enumerate(FORMATS.values(), 1):
        codes = core.TYPE_CODES[format.name], core.RULE_CODES[format.default_rule]
        sizes = format.padding, format.element.bits, format.block, format.scale.bits // 8
        found.library.mx_declare_format(code, FORMAT_FACTS.pack(*codes, *sizes, format.has_outer_scale))
    if found.library.mx_register_operators(ctypes.c_void_p(_compat.library_handle(libtorch))):
        _registered.append(found.library)


def register_training() -> None:
    """After `register`, and once training's are defined too."""
    for library in _registered:
        library.mx_register_training_operators()


def are_enabled() -> bool:
    return _are_enabled


def enable(allowed: bool) -> None:
    global _are_enabled
    _are_enabled = allowed and bool(_registered)
    for library in _registered:
        library.mx_enable_operators(allowed)


def keep_error(error: Exception) -> None:
    """torch's C interface drops an exception's text, so the core is given it to raise again."""
    for library in _registered:
        library.mx_keep_error(str(error).encode())
