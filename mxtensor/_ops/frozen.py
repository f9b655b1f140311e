"""Operators without gradients, whose CPU kernels are C++ from the dispatcher on.

Their schemas hold no string, list or SymInt, so a compiled graph calls them without Python. Each has an overload named
`python`, to which the C++ kernel passes what it does not take: unusual operands, errors, and `use_backends`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mxtensor._backends.cpu import operators
from mxtensor._ops import library


def define_frozen(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    operator = library.define(schema, run, fake)
    guarded = library.guarded(operator, run)

    def for_the_core(*arguments: Any) -> Any:
        try:
            return guarded(*arguments)
        except Exception as error:
            operators.keep_error(error)
            raise

    name, signature = schema.split("(", 1)
    library.LIBRARY.define(f"{name}.python({signature}")
    library.LIBRARY.impl(f"{name}.python", for_the_core, "CPU")
    return operator
