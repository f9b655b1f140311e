"""Imports of optional packages, with an error that says what to install."""

from importlib import import_module
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"this needs the {error.name} package; install it, or run pip install '.[{extra}]' in mxtensor's folder"
        ) from error
