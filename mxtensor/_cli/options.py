"""Options and model loading that several commands share."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mxtensor._checkpoint.consolidated import as_transformers
from mxtensor._checkpoint.files.folders import CONFIG, PARAMS, STAGING
from mxtensor._checkpoint.files.tokenizer import load_tokenizer
from mxtensor._checkpoint.fitting import checked_loaders
from mxtensor._checkpoint.loading import load_model
from mxtensor._checkpoint.source import Checkpoint, open_checkpoint, summarized
from mxtensor._extras import require
from mxtensor._formats import FLOAT_DTYPES, Format
from mxtensor._model.hosts.transformers import parse_config
from mxtensor._model.naming import ModelMap
from mxtensor._quantization.calibration.reading import checked_encoding

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_DTYPES}


def _parsed(check: Callable[[str], object], text: str) -> object:
    """argparse hides the message of a ValueError."""
    try:
        return check(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


format_argument = partial(_parsed, Format.named)


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


_PATTERNS = {"action": "extend", "nargs": "+", "metavar": "PATTERN"}
_SHARED: dict[str, dict[str, Any]] = {
    "--activations": {"type": format_argument, "help": "quantize activations too, to this format"},
    "--head": {"type": format_argument, "metavar": "FORMAT", "help": "pack the output head too; mxint8 costs least"},
    "--include": {**_PATTERNS, "help": "take these layers, instead of the usual ones"},
    "--exclude": {**_PATTERNS, "help": "leave these layers alone"},
    "--bits-per-weight": {
        "type": float,
        "metavar": "BITS",
        "help": "promote sensitive layers to mxfp8, up to this mean size",
    },
    "--smooth": {"action": "store_true", "help": "move the activations' range into the weights; needs --calibration"},
    "--encoding": {
        "type": partial(_parsed, checked_encoding),
        "metavar": "NAME",
        "help": "of the text files (default: detected)",
    },
    "--length": {"type": positive_integer, "default": 512, "metavar": "N", "help": "tokens in a window (default: 512)"},
    "--seed": {"type": int, "default": 0, "help": "for sampling, and for choosing windows of text"},
    "--dtype": {"choices": DTYPES, "help": "of activations and unconverted weights (default: the model's)"},
    "--device": {"help": "where the model runs (default: a GPU if there is one)"},
    "--all": {"action": "store_true", "help": "give every layer a line of its own"},
    "--json": {"action": "store_true", "help": "print the report as JSON"},
}


def add_shared(parser: argparse.ArgumentParser, *flags: str) -> None:
    """Adds options that mean the same in every command that has them."""
    for flag in flags:
        parser.add_argument(flag, **_SHARED[flag])


def choose_device(name: str | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"cannot use the device {name!r} ({str(error).splitlines()[0]}); try --device cpu") from None


def load_language_model(name: str, dtype: str | None) -> tuple[Any, Any]:
    """A causal language model and its tokenizer, from a folder or the Hub. No code from either is run.

    The weights of a packed checkpoint stay packed.
    """
    require("transformers", "transformers")
    path = Path(name).expanduser()
    if path.exists() and not any((path / each).exists() for each in (CONFIG, PARAMS, STAGING)):
        raise ValueError(f"{name} has no {CONFIG}; give a model's folder or its Hub id")
    if not path.exists() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise ValueError(f"there is no folder {name}; give a model's folder or its Hub id")
    try:
        checkpoint = open_checkpoint(name)
        model = _causal_model(checkpoint, DTYPES[dtype] if dtype else checkpoint.dtype)
        tokenizer = load_tokenizer(checkpoint.path, model.config)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise ValueError(f"cannot load {name} as a causal language model: {cause}") from error
    for note in summarized(checkpoint.notes):
        print(f"note: {note}", file=sys.stderr)
    return model, tokenizer


def _causal_model(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    is_mistrals = checkpoint.params is not None
    checkpoint = as_transformers(checkpoint)
    transformers, config = require("transformers", "transformers"), parse_config(checkpoint.config, checkpoint.path)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"transformers has none of the type {config.model_type}")
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    checkpoint.config["architectures"] = [model_class.__name__]
    if checkpoint.layout.method or is_mistrals:
        return load_model(checkpoint, dtype, None)
    # transformers maps dense files into memory, which lets `convert` drop each weight as it goes.
    # It would fill a missing weight with random numbers.
    checked_loaders(checkpoint, ModelMap(checkpoint.skeleton()), [])
    transformers.logging.disable_progress_bar()
    generation = checkpoint.generation_config()
    with checkpoint.watch.unchanged():
        return model_class.from_pretrained(checkpoint.path, config=config, dtype=dtype, generation_config=generation)
