"""Reads text files and JSON Lines files, however they were saved: documents, chats, prompts with their responses."""

import codecs
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mxtensor._extras import require

JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
CERTAIN_ENCODINGS = ("ascii", "utf-8", "utf-16", "utf-32")
NAME_THE_ENCODING = "name its encoding with --encoding (encoding= in Python)"
CHAT_FIELDS = ("messages", "conversations")
# A record's text is the first of these that has any,
TEXT_FIELDS = ("text", "content")
# or else all of these, in this order.
EXCHANGE_FIELDS = (
    *("system", "system_prompt", "title", "context", "passage", "document", "article"),
    *("instruction", "question", "query", "problem", "prompt", "input", *CHAT_FIELDS, "choices"),
    *("output", "answer", "answers", "solution", "completion", "response", "summary", "chosen", "rejected"),
)
# A single word in one of these describes a record, and is no part of its text.
LABEL_FIELDS = re.compile(r"(.*_)?(id|uuid|url|date|timestamp|source|lang|language|category|split|role|from|type)")
SPEAKERS = {"human": "user", "gpt": "assistant"}
MOST_FIELDS_NAMED = 8


def read_documents(source: str | Path, tokenizer: Any = None, encoding: str | None = None) -> list[str]:
    """The whole of a text file, or the text of each JSON record. Chats take the tokenizer's template."""
    path = Path(source).expanduser()
    if path.is_dir() or not path.exists():
        raise ValueError(f"there is no file {path}; give a text or JSON Lines file")
    text = re.sub(r"\r+\n|\r", "\n", _decoded(path, encoding)).replace("\ufeff", "").rstrip("\x1a")
    if text.startswith("version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the text itself; run `git lfs pull` in its repository")
    if path.suffix.lower() in JSON_SUFFIXES or starts_with_a_record(text):
        documents = record_texts(text, path, tokenizer)
    else:
        documents = [text]
    documents = [document for document in documents if document.strip()]
    if not documents:
        raise ValueError(f"{path} is empty; give a file with some text in it")
    return documents


def check_readable(source: str | Path, encoding: str | None) -> None:
    """Raises now what reading would raise after some slow work. A pipe, which can be read only once, is left alone."""
    path = Path(source).expanduser()
    if path.is_file() or path.is_dir() or not path.exists():
        with warnings.catch_warnings(action="ignore"):  # The real reading gives them.
            read_documents(path, encoding=encoding)


def checked_encoding(name: str) -> str:
    try:
        "text".encode(name)
    except (LookupError, UnicodeError):
        raise ValueError(f"{name!r} is not a text encoding; give one such as utf-8, cp1252 or shift_jis") from None
    return codecs.lookup(name).name


def _decoded(path: Path, encoding: str | None) -> str:
    data = path.read_bytes()
    name = encoding or require("chardet", "transformers").detect(data, max_bytes=len(data) or 1)["encoding"]
    if name is None:
        raise ValueError(f"cannot decode {path} as text; unpack it if it is compressed, or {NAME_THE_ENCODING}")
    name = checked_encoding(name)
    try:
        text = data.decode(name)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"cannot decode {path}: byte {error.start} is not valid {name.upper()}; repair it, or {NAME_THE_ENCODING}"
        ) from None
    if encoding is None and not name.startswith(CERTAIN_ENCODINGS):
        warnings.warn(
            f"{path} was read as {name}, which is a guess; if that is wrong, {NAME_THE_ENCODING}",
            stacklevel=3,
        )
    return text


def starts_with_a_record(text: str) -> bool:
    try:
        return isinstance(json.loads(text.lstrip().partition("\n")[0]), dict)
    except (ValueError, RecursionError):
        return False


def record_texts(text: str, path: Path, tokenizer: Any) -> list[str]:
    """Each record's text. One warning names every field whose text is not in it."""
    documents = []
    unread: Counter[str] = Counter()
    first_line = None
    for line, record in _records(text, path):
        documents.append(_record_text(record, tokenizer, f"{path}, line {line}"))
        for field, value in _strings(record):
            if value.strip() not in documents[-1] and not _is_label(field, value):
                unread[field] += len(value)
                first_line = first_line or line
    if unread:
        fields = [f"{field} ({count:,} characters)" for field, count in unread.most_common(MOST_FIELDS_NAMED)]
        others = f" and {len(unread) - len(fields)} more" if len(unread) > len(fields) else ""
        warnings.warn(
            f"{path} has text that is not used, from line {first_line} on, in {', '.join(fields)}{others}; "
            'to use it, put it in each record\'s "text"',
            stacklevel=3,
        )
    return documents


def _records(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each JSON value with its line number. A value may span lines, and an array counts as its entries."""
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_fields)
    gap = re.compile(r"\S")
    line, start, end = 1, 0, 0
    while found := gap.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(
                f"{path}, line {line} is not valid JSON ({getattr(error, 'msg', 'nested too deeply')}); "
                'write one record a line, such as {"text": "..."}'
            ) from None
        yield from ((line, record) for record in (value if isinstance(value, list) else [value]))


def _fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An object with its names in lower case. JSON would keep only the last of two fields with one name."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        name = key.strip().lower()
        fields[f"{name} #{len(fields) + 1}" if name in fields else name] = value
    return fields


def _strings(value: Any, field: str = "") -> Iterator[tuple[str, str]]:
    """Every string at any depth, with the path of its field."""
    if isinstance(value, str):
        yield field, value
    elif isinstance(value, list):
        for entry in value:
            yield from _strings(entry, field)
    elif isinstance(value, dict):
        for name, entry in value.items():
            yield from _strings(entry, f"{field}.{name}" if field else name)


def _is_label(field: str, value: str) -> bool:
    return bool(LABEL_FIELDS.fullmatch(field.rpartition(".")[2])) and value.isascii() and len(value.split()) == 1


def _record_text(record: Any, tokenizer: Any, where: str) -> str:
    if isinstance(record, str):
        return record
    fields = record if isinstance(record, dict) else {}
    if not any(name in fields for name in (*TEXT_FIELDS, *EXCHANGE_FIELDS)):
        found = f"the fields {', '.join(record)}" if fields else json.dumps(record)[:40]
        raise ValueError(f'{where} has {found}, but no text; give each record a "text" string or a "messages" list')
    for name in TEXT_FIELDS:
        if (text := _field_text(name, fields.get(name), tokenizer, where)).strip():
            return text
    parts = {name: _field_text(name, fields[name], tokenizer, where) for name in EXCHANGE_FIELDS if name in fields}
    chats = {name: text for name, text in parts.items() if _is_chat(name, fields[name])}
    # A prompt is often given both on its own and as the first turn of a chat.
    repeated = [name for name in parts.keys() - chats.keys() if any(parts[name] in chat for chat in chats.values())]
    return "\n".join(text for name, text in parts.items() if text and name not in repeated)


def _is_chat(name: str, value: Any) -> bool:
    if not isinstance(value, list):
        return False
    return name in CHAT_FIELDS or any(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in value)


def _field_text(name: str, value: Any, tokenizer: Any, where: str) -> str:
    if _is_chat(name, value):
        return _chat_text(value, tokenizer, where)
    return "\n".join(text for field, text in _strings(value) if not _is_label(field, text))


def _chat_text(turns: list[Any], tokenizer: Any, where: str) -> str:
    messages = []
    for turn in turns:
        if not isinstance(turn, dict):
            raise ValueError(f'{where} has a message that is not an object with "role" and "content"')
        role = str(turn.get("role", turn.get("from", "user")))
        content = turn.get("content", turn.get("value")) or ""
        if isinstance(content, list):  # Text, among pictures and the like.
            content = "".join(str(part.get("text") or "" if isinstance(part, dict) else part) for part in content)
        messages.append({"role": SPEAKERS.get(role, role), "content": str(content)})
    if not messages or not getattr(tokenizer, "chat_template", None):
        return "\n".join(message["content"] for message in messages)
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False)
    except Exception as error:  # A template raises Jinja's own errors.
        raise ValueError(f'the chat template refuses {where} ({error}); mend it, or give it as "text"') from error
