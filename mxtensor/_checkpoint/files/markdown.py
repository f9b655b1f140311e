"""A model card as a file: YAML between two rules, and then Markdown. Ours ends in a digest of itself."""

import hashlib
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

CARD = "README.md"
FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^(?:---|\.\.\.)[ \t]*$\n?", re.DOTALL | re.MULTILINE)
SEAL = re.compile(rb"(.*)<!-- mxtensor ([0-9a-f]{16}) -->\n", re.DOTALL)
# In a block that is not YAML as a whole, any other line with a colon could be prose.
SALVAGED = re.compile(r"^(licen[sc]e\w*|extra_gated\w*|language|pipeline_tag|library_name):.*(\n([ \t-].*)?$)*", re.M)


class Field(NamedTuple):
    """The node is what is written again: as values, `no` for Norwegian would become false, and 1.10 would lose a 0."""

    node: yaml.Node
    value: Any

    @staticmethod
    def of(value: Any) -> "Field":
        return Field(yaml.compose(yaml.safe_dump(value), yaml.SafeLoader), value)


class Card(NamedTuple):
    fields: dict[str, Field]
    body: str
    unreadable: str = ""  # Front matter that is not a YAML mapping.

    def get(self, key: str) -> Any:
        return self.fields[key].value if key in self.fields else None

    def sealed(self) -> bytes:
        pairs = [(Field.of(key).node, field.node) for key, field in self.fields.items()]
        front = yaml.serialize(yaml.MappingNode("tag:yaml.org,2002:map", pairs), allow_unicode=True)
        content = f"---\n{front}---\n\n{self.body}\n\n".encode()
        return content + b"<!-- mxtensor %s -->\n" % _digest(content)


def read_card(data: bytes) -> Card:
    import chardet  # It takes longer to import than a small model does to load.

    data = _unsealed(data) or data
    encoding = chardet.detect(data, max_bytes=len(data) or 1)["encoding"] or "utf-8"
    text = re.sub(r"\r+\n|\r", "\n", data.decode(encoding, "replace")).lstrip("\ufeff")
    front = FRONT_MATTER.match(text)
    if front is None:
        return Card({}, text.strip("\n"))
    body = text[front.end() :].strip("\n")
    if (fields := _fields(front[1])) is not None:
        return Card(fields, body)
    salvaged = [_fields(entry[0]) or {} for entry in SALVAGED.finditer(front[1])]
    return Card({key: field for each in salvaged for key, field in each.items()}, body, front[1])


def _fields(text: str) -> dict[str, Field] | None:
    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
        values = {} if root is None else loader.construct_document(root)  # This also resolves merge keys in `root`.
    except (yaml.YAMLError, ValueError, RecursionError):  # The second is for a date such as 2024-13-01.
        return None
    if not isinstance(values, dict):
        return None
    pairs = [] if root is None else root.value
    return {key.value: Field(node, values.get(key.value)) for key, node in pairs}


def is_unedited_card(path: Path) -> bool:
    """Whether it is a card that we wrote, wherever it has been since."""
    try:
        return path.is_file() and _unsealed(path.read_bytes()) is not None
    except OSError:
        return False


def _unsealed(data: bytes) -> bytes | None:
    seal = SEAL.fullmatch(data)
    return seal[1] if seal and seal[2] == _digest(seal[1]) else None


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest()[:16].encode()


def code(text: str) -> str:
    """Markdown that shows any text as it is, on one line."""
    line = " ".join(text.split())
    return f"{_ticks(line, 1)} {line} {_ticks(line, 1)}" if "`" in line else f"`{line}`"


def code_block(text: str) -> str:
    return f"{_ticks(text, 3)}\n{text.rstrip()}\n{_ticks(text, 3)}"


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
