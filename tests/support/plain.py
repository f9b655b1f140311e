"""transformers as an oracle. It runs in a process that never imports mxtensor, whose integration changes it."""

import multiprocessing
import os
import pickle
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from typing import NamedTuple

import pytest
import torch


class Opened(NamedTuple):
    state: dict
    logits: torch.Tensor
    faults: list  # The tensors that it missed, or had no use for.
    layer_output: torch.Tensor | None


@cache
def _process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def opened_by_transformers(folder, tokens, decoder=None, layer=None):
    """`decoder` names a config class, which is asked to dequantize. `layer` is a module's name, and an input for it."""
    pytest.importorskip("transformers")
    pytest.importorskip("compressed_tensors")
    # Pickled here, since the pool would send tensors through shared memory.
    return pickle.loads(_process().submit(_open, pickle.dumps((str(folder), tokens, decoder, layer))).result())


@torch.no_grad()
def _open(request):
    os.environ["HF_HUB_OFFLINE"] = "1"  # It would look for kernels there.
    import transformers

    folder, tokens, decoder, layer = pickle.loads(request)
    options = {"quantization_config": getattr(transformers, decoder)(dequantize=True)} if decoder else {}
    with warnings.catch_warnings(action="ignore"):
        model, facts = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.bfloat16, output_loading_info=True, **options
        )
    logits = model(tokens).logits  # It decompresses on first use.
    output = layer and model.get_submodule(layer[0])(layer[1])
    assert "mxtensor" not in sys.modules
    faults = sorted({*facts["missing_keys"], *facts["unexpected_keys"]})
    return pickle.dumps(Opened(model.state_dict(), logits, faults, output))
