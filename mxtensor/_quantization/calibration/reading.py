"""Reads text files and JSON Lines files, however they were saved."""

from __future__ import annotations

import codecs
import re
import warnings
from pathlib import Path
from typing import Any

from mxtensor._extras import require
from mxtensor._quantization.calibration.records import record_texts, starts_with_a_record

JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
CERTAIN_ENCODINGS = ("ascii", "utf-8", "utf-16", "utf-32")
NAME_THE_ENCODING = "name its encoding with --encoding (encoding= in Python)"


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
