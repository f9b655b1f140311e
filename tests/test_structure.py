"""The shape of the project: its layers and its public names."""

import ast
import re
from importlib import import_module
from pathlib import Path

import pytest

import mxtensor as mx

ROOT = Path(__file__).parents[1]
# A module may import its own layer and those before it.
LAYERS = [
    "_extras",
    "_pickles",
    "_compat",
    "_formats",
    "_layouts",
    "_backends",
    "_ops",
    "_tensor",
    "_model",
    "_quantization",
]
FEATURES = ["_checkpoint", "_evaluation", "training", "integrations", "_cli"]


def imported_layers(path):
    """What a module imports as it loads. Imports inside functions are how a layer reaches an optional one."""
    for node in ast.parse(path.read_text()).body:
        names = [alias.name for alias in getattr(node, "names", ())]
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{name}" for name in names]
        yield from (name.split(".")[1] for name in names if name.startswith("mxtensor."))


@pytest.mark.parametrize("layer", LAYERS + FEATURES)
def test_layers_import_only_those_before_them(layer):
    order = LAYERS + FEATURES
    files = [*(ROOT / "mxtensor" / layer).rglob("*.py"), *(ROOT / "mxtensor").glob(f"{layer}.py")]
    assert files
    for path in files:
        assert not set(imported_layers(path)) & set(order[order.index(layer) + 1 :]), path


def test_every_module_is_in_a_layer():
    found = {path.stem for path in (ROOT / "mxtensor").iterdir() if not path.name.startswith(("__", "py.typed"))}
    assert found == set(LAYERS + FEATURES)


def test_public_names_are_documented():
    docs = " ".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    for module in (mx, import_module("mxtensor.training")):
        for name in module.__all__:
            assert getattr(module, name) and re.search(rf"[.`]{name}\b", docs), name
