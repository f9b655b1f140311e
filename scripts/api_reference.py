"""Writes docs/api.md from the public signatures and docstrings. `make docs` runs it."""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from types import ModuleType
from typing import Any

import mxtensor

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"
WIDTH = 100
# Members that the package's own layers share, and that are promised to no one.
DETAILS = {
    "ConvertedWeight": {"of"},
    "Format": {"code", "largest", "padding"},
    "MXTensorConfig": {"from_dict", "to_dict", "to_diff_dict"},
    "Scale": {"is_coded", "is_relative", "storage"},
}
INTRODUCTION = """\
# API reference

Every public name, with `mx` for `mxtensor`. `make docs` writes this page from the docstrings, so edit those.
`mxtensor COMMAND --help` describes the command line, and [its own page](torchtitan.md)
the converter for torchtitan."""


def public_modules() -> list[ModuleType]:
    names = [module.name for module in iter_modules(mxtensor.integrations.__path__)]
    integrations = [f"integrations.{name}" for name in names if name != "torchtitan"]  # It needs another torch.
    return [mxtensor, *(import_module(f"mxtensor.{name}") for name in ("training", *integrations))]


def _definition(value: Any) -> Any:
    """Signatures are read from the source, which is the same under every version of Python and torch."""
    if inspect.isclass(value):  # It may be published under another module than the one that defines it.
        ours = [module for name, module in sys.modules.items() if name.startswith("mxtensor")]
        holders = (module for module in ours if vars(module).get(value.__name__) is value)
        nodes = (node for module in holders for node in ast.parse(inspect.getsource(module)).body)
        return next(node for node in nodes if isinstance(node, ast.ClassDef) and node.name == value.__name__)
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


@cache
def _type_aliases() -> dict[str, str]:
    sources = "\n".join(path.read_text() for path in sorted((ROOT / "mxtensor").rglob("*.py")))
    return dict(re.findall(r"^([A-Z][a-z]\w+) = (\w[^#\n]* \| [^#\n]*?)(?:  #.*)?$", sources, re.MULTILINE))


def _annotation(node: ast.expr) -> str:
    """Spells out type aliases, which are private."""
    written = ast.unparse(node)
    spelled = re.sub(r"\w+", lambda word: _type_aliases().get(word[0], word[0]), written)
    return written if spelled == written else _annotation(ast.parse(spelled, mode="eval").body)


def _parameters(function: Any) -> Iterator[str]:
    arguments = _definition(function).args
    written = {node.arg: node for node in ast.walk(arguments) if isinstance(node, ast.arg)}
    for name, parameter in inspect.signature(function).parameters.items():
        node = written[name]
        if node in arguments.kwonlyargs[:1] and not arguments.vararg:
            yield "*"
        if node.annotation is not None:
            stars = {arguments.vararg: "*", arguments.kwarg: "**"}.get(node, "")
            default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
            yield f"{stars}{name}: {_annotation(node.annotation)}{default}"


def _signature(name: str, function: Any) -> str:
    parameters = list(_parameters(function))
    result = _annotation(_definition(function).returns)
    # A generator under `contextmanager` is called for its context.
    result = "context manager" if inspect.isgeneratorfunction(inspect.unwrap(function)) else result
    arrow = "" if function.__name__ == "__init__" else f" -> {result}"
    line = f"{name}({', '.join(parameters)}){arrow}"
    if len(line) <= WIDTH:
        return line
    return "\n".join([f"{name}(", *(f"    {parameter}," for parameter in parameters), f"){arrow}"])


def _body(cls: type) -> list[ast.stmt]:
    """It includes that of a private base that makes the instances."""
    private = [base for base in cls.__bases__ if base.__module__.startswith("mxtensor._")]
    bases = [base for base in private if "__init__" in vars(base)]
    return [node for owner in (*bases, cls) for node in _definition(owner).body]


def _class_signature(name: str, cls: type) -> str:
    """The constructor if it is written out, and otherwise the fields."""
    body = _body(cls)
    if any(getattr(node, "name", None) == "__init__" for node in body):
        return _signature(name, cls.__init__)
    public_bases = [base.__name__ for base in cls.__bases__ if base.__name__ in mxtensor.__all__]
    lines = [f"class {name}({public_bases[0]})" if public_bases else f"class {name}"]
    for node in body:
        if isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_") and not _is_opaque(cls):
            default = f" = {ast.unparse(node.value)}" if isinstance(node.value, ast.Constant | ast.Tuple) else ""
            lines.append(f"    {node.target.id}: {_annotation(node.annotation)}{default}")
    return "\n".join(lines)


def _is_opaque(cls: type) -> bool:
    return "Its fields are private." in cls.__doc__


def _prose(value: Any) -> str:
    """The docstring as Markdown, with a list for `Args:` or `Attributes:`."""
    text = ast.get_docstring(_definition(value)) or ""
    text = re.sub(r"^(Args|Attributes):\n", "", text, flags=re.MULTILINE)
    text = re.sub(r"^    ([\w, ]+): ", lambda row: f"- `{row[1].replace(', ', '`, `')}`: ", text, flags=re.MULTILINE)
    return re.sub(r"^ {8}", "  ", text, flags=re.MULTILINE)


def _members(cls: type) -> Iterator[str]:
    """Those in the class's own body, less the methods of torch's that it overrides without a word."""
    for name in (node.name for node in _body(cls) if isinstance(node, ast.FunctionDef)):
        if name.startswith("_") or name in DETAILS.get(cls.__name__, ()):
            continue
        member = inspect.getattr_static(cls, name)
        is_property = isinstance(member, property | cached_property)
        function = (getattr(member, "fget", None) or member.func) if is_property else getattr(cls, name)
        if hasattr(cls.__base__, name) and not function.__doc__:
            continue
        title = f"{name}: {_annotation(_definition(function).returns)}" if is_property else _signature(name, function)
        title = " ".join(title.split()).replace("( ", "(").replace(", )", ")")
        yield textwrap.indent(f"- `{title}`\n{_prose(function)}", "  ").strip()


def _entry(name: str, value: Any) -> Iterator[str]:
    short_name = name.rpartition(".")[2]
    yield f"### `{name}`"
    signature = _class_signature if inspect.isclass(value) else _signature
    yield f"```text\n{signature(short_name, value)}\n```"
    yield _prose(value)
    if inspect.isclass(value):
        yield "\n".join(_members(value))


def _section(module: ModuleType) -> Iterator[str]:
    yield f"## `{module.__name__}`"
    yield module.__doc__.splitlines()[0]
    values = {name: getattr(module, name) for name in module.__all__}
    functions_first = sorted(filter(lambda name: callable(values[name]), values), key=lambda name: name[0].isupper())
    for name in functions_first:
        yield from _entry(f"{module.__name__.replace('mxtensor', 'mx')}.{name}", values[name])


def render() -> str:
    paragraphs = [INTRODUCTION, *(paragraph for module in public_modules() for paragraph in _section(module))]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
