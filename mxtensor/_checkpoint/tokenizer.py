"""A checkpoint's tokenizer."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from mxtensor._checkpoint.folders import copy_side_file, has_byte_order_mark, side_files
from mxtensor._extras import require


def load_tokenizer(folder: Path, config: Any) -> Any:
    load = require("transformers", "transformers").AutoTokenizer.from_pretrained
    if not any(map(has_byte_order_mark, folder.glob("*.json"))):
        return load(folder, config=config, trust_remote_code=False)
    with tempfile.TemporaryDirectory() as clean:
        for path, wanted in side_files(folder):
            if wanted and len(path.parts) == 1:
                copy_side_file(folder / path, clean / path)
        return load(clean, config=config, trust_remote_code=False)
