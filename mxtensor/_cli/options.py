"""Argument types and model loading that several commands share."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import torch

from mxtensor._extras import require
from mxtensor._formats import FLOAT_DTYPES, Format

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_DTYPES}


def format_argument(name: str) -> Format:
    try:
        return Format.named(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


def choose_device(name: str | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"cannot use the device {name!r} ({str(error).splitlines()[0]}); try --device cpu") from None


def load_language_model(name: str, dtype: str | None) -> tuple[Any, Any]:
    """A causal language model and its tokenizer, from a folder or the Hub. No code from either is run."""
    transformers = require("transformers", "transformers")
    path = Path(name).expanduser()
    if path.exists():
        name = str(path)
        if not (path / "config.json").is_file():
            raise ValueError(f"{name} has no config.json; give a model's folder or its Hub id")
    elif name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise ValueError(f"there is no folder {name}; give a model's folder or its Hub id")
    transformers.logging.disable_progress_bar()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=DTYPES[dtype] if dtype else "auto", trust_remote_code=False
        )
        return model, transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise ValueError(f"cannot load {name} as a causal language model: {cause}") from error
