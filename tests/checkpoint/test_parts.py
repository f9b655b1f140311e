"""Within the checkpoint code, each part imports only those before it."""

import ast
from pathlib import Path

from mxtensor import _checkpoint

ORDER = "entries files schemes servers source experts fitting planning writing".split()  # Then the public calls.


def rank(part):
    return ORDER.index(part) if part in ORDER else len(ORDER)


def test_lower_parts_never_import_upper_ones():
    root = Path(_checkpoint.__file__).parent
    assert set(ORDER) <= {path.stem for path in root.iterdir()}
    for path in root.rglob("*.py"):
        own = rank(path.relative_to(root).parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                for name in (f"{node.module}.{alias.name}" for alias in node.names):
                    assert not name.startswith("mxtensor._checkpoint.") or rank(name.split(".")[2]) <= own, (path, name)
