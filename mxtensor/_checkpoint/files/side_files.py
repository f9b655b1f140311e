"""The files of a model beside its weights and config.json: which to copy, and which belong to one model alone."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from mxtensor._checkpoint.files.containers import is_lfs_pointer
from mxtensor._checkpoint.files.folders import WEIGHT_SUFFIXES, module_folders

CHECKPOINT_FILES = re.compile(
    r"(config|hf_quant_config|quantization_config)\.json|(model\.safetensors|pytorch_model\.bin)(\.index\.json)?"
    r"|model(\.safetensors)?-\d+-of-\d+\.safetensors|pytorch_model-\d+-of-\d+\.bin"
    r"|consolidated(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|diffusion_pytorch_model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
# What transformers and servers read as a tokenizer, a chat template, a processor or generation settings.
SETTINGS = re.compile(
    r"tokenizer(\.[\d.]+)?\.json|tokenizer\.model(\.v\d\w*)?|[^/]+\.tiktoken|tekken\.json|prophetnet\.tokenizer"
    r"|(tokenizer|audio_tokenizer|generation|processor|preprocessor|video_preprocessor)_config\.json"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
    r"|(special_tokens_map|added_tokens|byte_maps|emoji|normalizer|word_pronunciation|word_shape)\.json"
    r"|(entity_|target_)?vocab(-src|-tgt)?\.json|(vocab|merges|dict)\.txt|bpe\.codes|(source|target)\.spm"
    r"|(spiece|spm|spm_char|sentencepiece|sentencepiece\.bpe|tiktoken)\.model"
)
# What loaders read only where the model's other files lead them to it.
REFERRED_TO = re.compile(
    r"(modeling|configuration|tokenization|\w*processing)_\w+\.py|.+/(config\.json|tokenizer[^/]*|vocab\.\w+)"
    r"|(modules|params|sentence_bert_config|config_sentence_transformers)\.json"
)
TEMPLATES = "additional_chat_templates"
OTHER_WEIGHTS = "they hold other weights"
POINTER = "each is a Git LFS pointer, not the file itself (run `git lfs pull` in the source)"
ORIGIN_ATTRIBUTE = "user.mxtensor.copied"


def side_files(
    folder: Path, ignored: Collection[Path] = (), inside: Path = Path()
) -> Iterator[tuple[Path, str | None]]:
    """The relative path of everything in a folder, with the reason if a copy of the model should not have it."""
    modules = module_folders(folder)
    for name in sorted(os.listdir(folder / inside)):
        path = folder / inside / name
        if path in ignored:
            continue
        reason = _reason_to_leave(path)
        if reason == OTHER_WEIGHTS and (inside / name).parts[0] in modules:
            reason = None
        if reason is None and path.is_dir():
            yield from side_files(folder, ignored, inside / name)
        else:
            yield inside / name, reason


def _reason_to_leave(path: Path) -> str | None:
    if path.name.startswith("."):
        return "they are hidden"
    try:
        if path.is_dir():
            if path.is_symlink():  # It could lead anywhere, and an export is often published.
                return "they are links to folders, which are not followed"
            # A folder with weights of its own is another export of the model, and its files belong to that.
            return OTHER_WEIGHTS if any(map(holds_weights, os.listdir(path))) else None
        if not path.is_file():
            return "they are not regular files" if path.exists() else "they are links to files that are missing"
        if is_lfs_pointer(path):
            return POINTER
    except OSError as error:
        return f"they cannot be read ({error.strerror})"
    return OTHER_WEIGHTS if holds_weights(path.name) else None


def holds_weights(name: str) -> bool:
    return name.lower().removesuffix(".index.json").endswith(WEIGHT_SUFFIXES)


def is_part_of_a_model(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (CHECKPOINT_FILES, SETTINGS, REFERRED_TO))


def is_odd_json(path: Path) -> bool:
    """Whether it is JSON in anything but plain UTF-8, which is all that transformers and servers accept."""
    if path.suffix != ".json" or not path.is_file():
        return False
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4)) != "utf-8"


def copy_side_file(source: Path, target: Path) -> None:
    """Copies the bytes, except that JSON becomes plain UTF-8."""
    if is_odd_json(source):
        content = source.read_bytes()
        with suppress(UnicodeError):
            target.write_bytes(content.decode(json.detect_encoding(content)).encode())
            return
    shutil.copyfile(source, target)


def mark_as_copied(path: Path, name: str) -> None:
    """Lets a later run tell this file, until it is edited or renamed, from the user's own. Not all systems can."""
    with suppress(OSError, AttributeError):
        os.setxattr(path, ORIGIN_ATTRIBUTE, _digest(path, name))


def was_copied(path: Path, name: str) -> bool:
    try:
        return os.getxattr(path, ORIGIN_ATTRIBUTE, follow_symlinks=False) == _digest(path, name)
    except (OSError, AttributeError):
        return False


def _digest(path: Path, name: str) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha256(os.fsencode(name))).digest()
