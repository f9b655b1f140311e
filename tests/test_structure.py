"""The shape of the project: its layers and its public names."""

import ast
import re
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

import pytest

import mxtensor as mx

ROOT = Path(__file__).parents[1]
# A module may import its own layer and those before it.
LAYERS = [
    "_extras",
    "_progress",
    "_pickles",
    "_compat",
    "_formats",
    "_layouts",
    "_backends",
    "_ops",
    "_tensor",
    "_model",
    "_runtime",
    "_quantization",
]
FEATURES = ["_checkpoint", "_evaluation", "training", "integrations", "_cli"]


def imported_names(tree, package):
    """Every module that the code can import: as it loads, in a function, for type checking, or by a string."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and re.search(r"(import_module|__import__|require)$", ast.unparse(node.func)):
            yield ast.unparse(node.args[0]).lstrip("f").strip("'")


def layers_after(layer, source, package="mxtensor"):
    """The later layers that the source reaches. A name that is worked out at run time could be any, so it counts."""
    order = LAYERS + FEATURES
    reached = {
        name.split(".")[1] for name in imported_names(ast.parse(source), package) if name.startswith("mxtensor.")
    }
    return reached - set(order[: order.index(layer) + 1])


@pytest.mark.parametrize("layer", LAYERS + FEATURES)
def test_layers_import_only_those_before_them(layer):
    files = [*(ROOT / "mxtensor" / layer).rglob("*.py"), *(ROOT / "mxtensor").glob(f"{layer}.py")]
    assert files
    for path in files:
        assert not layers_after(layer, path.read_text(), ".".join(path.relative_to(ROOT).parts[:-1])), path


@pytest.mark.parametrize(
    "source",
    [
        "def f():\n    from mxtensor.training import linear",
        "def f():\n    import mxtensor.training",
        "if TYPE_CHECKING:\n    from mxtensor import training",
        "from ..training import linear",
        "importlib.import_module('mxtensor.training')",
        "require('mxtensor.training', 'an extra')",
        "import_module(f'mxtensor.{name}')",
        "require('mxtensor.integrations.peft', 'peft')",
    ],
)
def test_a_lazy_import_counts(source):
    assert layers_after("_ops", source, "mxtensor._ops")


def test_every_module_is_in_a_layer():
    found = {path.stem for path in (ROOT / "mxtensor").iterdir() if not path.name.startswith(("__", "py.typed"))}
    assert found == set(LAYERS + FEATURES)


def test_public_names_are_documented():
    docs = " ".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    for module in (mx, import_module("mxtensor.training")):
        for name in module.__all__:
            assert getattr(module, name) and re.search(rf"[.`]{name}\b", docs), name
