"""Reads text files and JSON Lines files, however they were saved."""

from __future__ import annotations

import codecs
import json
import re
from pathlib import Path
from typing import Any

from mxtensor._extras import require

# UTF-32's marks come first, since its little-endian one starts with UTF-16's.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
TEXT_FIELDS = ("text", "content")
CHAT_FIELDS = ("messages", "conversations")
# These may stand together in a record, and are joined in this order.
EXCHANGE_FIELDS = ("instruction", "question", "prompt", "input", "output", "answer", "completion", "response")
SPEAKERS = {"human": "user", "gpt": "assistant"}
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")


def read_documents(source: str | Path, tokenizer: Any = None) -> list[str]:
    """The whole of a text file, or the text of each JSON record. Chats take the tokenizer's template."""
    path = Path(source).expanduser()
    if path.is_dir() or not path.exists():
        raise ValueError(f"there is no file {path}; give a text or JSON Lines file")
    text = re.sub(r"\r+\n|\r", "\n", _decode(path.read_bytes(), path)).replace("\ufeff", "").rstrip("\x1a")
    if len(CONTROL_CHARACTERS.findall(text)) > len(text) / 100:
        raise _undecodable(path)
    if path.suffix.lower() in JSON_SUFFIXES or _starts_with_a_record(text):
        documents = [_record_text(record, tokenizer, f"{path}, line {line}") for line, record in _records(text, path)]
    else:
        documents = [text]
    documents = [document for document in documents if document.strip()]
    if not documents:
        raise ValueError(f"{path} is empty; give a file with some text in it")
    return documents


def _undecodable(path: Path) -> ValueError:
    return ValueError(f"cannot decode {path} as text; unpack it if it is compressed, and save it as UTF-8")


def _decode(data: bytes, path: Path) -> str:
    marked = next((name for mark, name in BYTE_ORDER_MARKS.items() if data.startswith(mark)), None)
    if marked or data.count(0) <= len(data) / 100:  # Unmarked UTF-16 can be valid UTF-8, but is full of zeros.
        try:
            return data.decode(marked or "utf-8")
        except UnicodeDecodeError as error:
            if marked or _is_mostly_utf8(data):
                raise ValueError(
                    f"cannot decode {path}: byte {error.start} is not valid {(marked or 'utf-8').upper()}, "
                    "as the rest is; repair it and save the file as UTF-8"
                ) from None
    guesses = require("charset_normalizer", "transformers").from_bytes(data)
    if guesses.best() is None:
        raise _undecodable(path)
    # A few accents in English fit many code pages equally well, and Western Europe's is by far the commonest.
    western = [guess for guess in guesses if "cp1252" in guess.could_be_from_charset]
    return str(western[0] if western and sum(byte > 127 for byte in data) < len(data) / 20 else guesses.best())


def _is_mostly_utf8(data: bytes) -> bool:
    text = data.decode("utf-8", "replace")
    damaged = text.count("\ufffd")
    return len(text) - len(text.encode("ascii", "ignore")) - damaged > 2 * damaged


def _starts_with_a_record(text: str) -> bool:
    try:
        return isinstance(json.loads(text.lstrip().partition("\n")[0]), dict)
    except ValueError:
        return False


def _records(text: str, path: Path) -> list[tuple[int, Any]]:
    """Each JSON value with its line number. A value may span lines, and an array counts as its entries."""
    decoder, gap = json.JSONDecoder(strict=False), re.compile(r"\S")
    records: list[tuple[int, Any]] = []
    line, start, end = 1, 0, 0
    while found := gap.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {line} is not valid JSON ({error.msg}); "
                'write one record a line, such as {"text": "..."}'
            ) from None
        records += [(line, record) for record in (value if isinstance(value, list) else [value])]
    return records


def _record_text(record: Any, tokenizer: Any, where: str) -> str:
    if isinstance(record, str):
        return record
    fields = {key.strip().lower(): value for key, value in record.items()} if isinstance(record, dict) else {}
    for name in TEXT_FIELDS:
        if isinstance(fields.get(name), str):
            return fields[name]
    for name in CHAT_FIELDS:
        if isinstance(fields.get(name), list):
            return _chat_text(fields[name], tokenizer, where)
    if parts := [fields[name] for name in EXCHANGE_FIELDS if isinstance(fields.get(name), str)]:
        return "\n".join(filter(None, parts))
    if any(name in fields and fields[name] is None for name in TEXT_FIELDS):
        return ""
    found = f"the fields {', '.join(record)}" if fields else json.dumps(record)[:40]
    raise ValueError(f'{where} has {found}, but no text; give each record a "text" string or a "messages" list')


def _chat_text(turns: list[Any], tokenizer: Any, where: str) -> str:
    messages = []
    for turn in turns:
        if not isinstance(turn, dict):
            raise ValueError(f'{where} has a message that is not an object with "role" and "content"')
        role, content = str(turn.get("role", turn.get("from", "user"))), turn.get("content", turn.get("value")) or ""
        if isinstance(content, list):
            content = "".join(part.get("text", "") if isinstance(part, dict) else str(part) for part in content)
        messages.append({"role": SPEAKERS.get(role, role), "content": str(content)})
    if messages and getattr(tokenizer, "chat_template", None):
        return tokenizer.apply_chat_template(messages, tokenize=False)
    return "\n".join(message["content"] for message in messages)
