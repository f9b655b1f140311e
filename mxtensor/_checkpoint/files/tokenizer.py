"""A checkpoint's tokenizer."""

import tempfile
from pathlib import Path
from typing import Any

from mxtensor._checkpoint.files.containers import check_not_a_pointer
from mxtensor._checkpoint.files.side_files import SETTINGS, copy_side_file, is_odd_json, side_files
from mxtensor._extras import require


def load_tokenizer(folder: Path, config: Any) -> Any:
    for path in folder.glob("chat_template.*"):  # It would load, as a template that ignores the chat.
        check_not_a_pointer(path)
    try:
        return _load(folder, config)
    except Exception:  # Its parsers raise classes of their own, and name no file.
        for path in folder.glob("*"):
            if SETTINGS.fullmatch(path.name) and path.is_file():
                check_not_a_pointer(path)
        raise


def _load(folder: Path, config: Any) -> Any:
    load = require("transformers", "transformers").AutoTokenizer.from_pretrained
    if not any(map(is_odd_json, folder.glob("*.json"))):
        return load(folder, config=config, trust_remote_code=False)
    with tempfile.TemporaryDirectory() as clean:
        for path, reason_to_leave in side_files(folder):
            if reason_to_leave is None and len(path.parts) == 1:
                copy_side_file(folder / path, clean / path)
        return load(clean, config=config, trust_remote_code=False)
