"""The public members of a module, and a value from each public call that returns a type of ours."""

import inspect

import torch
from torch import nn

import mxtensor as mx
from mxtensor._formats import FORMATS
from tests.support.numerics import varied


def members(module):
    found = {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    return {name: value for name, value in found.items() if not inspect.ismodule(value)}


def returned_values(folder):
    x = varied(2, 32)
    layer = nn.Linear(32, 8)
    torch.save({"fc.weight": torch.ones(8, 32)}, folder / "weights.pt")
    trained = nn.Linear(32, 8)
    mx.training.convert(trained, mx.training.Recipe(quantization_aware=True))
    with mx.training.monitor(trained) as readings:
        trained(x)
    return [
        readings,
        readings.layers["weight"]["weight"],
        mx.training.pack(trained),
        *(mx.quantize(x, format) for format in FORMATS),
        *(value for format in FORMATS.values() for value in (format, format.element, format.scale)),
        mx.training.convert(nn.Linear(32, 8), "nvfp4"),
        mx.training.dispatch(x, torch.tensor([1, 0]), 2),
        mx.convert(layer, "nvfp4", "nvfp4"),
        mx.explain(x, layer.weight),
        mx.quantize_checkpoint(folder / "weights.pt", folder / "packed", "mxfp4"),
    ]
