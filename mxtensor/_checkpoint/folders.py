"""Finds a checkpoint's files: in a folder, on their own, or on the Hugging Face Hub."""

from __future__ import annotations

import codecs
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from mxtensor._checkpoint.containers import MAX_TENSORS, Contents, read_json, read_weights
from mxtensor._checkpoint.staging import check_finished
from mxtensor._extras import require

Location = str | os.PathLike[str]

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
USUAL_NAMES = (WEIGHTS, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
WEIGHT_SUFFIXES = tuple(".safetensors .bin .pt .pth .ckpt .gguf .onnx .onnx_data .h5 .msgpack .ot .tflite".split())
EXPORT_FOLDERS = ("original/*", "onnx/*", "openvino/*", "coreml/*", "runs/*")  # Common on the Hub, and never needed.
QUANTIZATION_FILES = (CONFIG, "hf_quant_config.json")  # These describe the old weights.


def locate(location: Location) -> Path:
    """The local file or folder, after downloading it if `location` is a Hub id."""
    path = Path(location).expanduser()
    if path.exists():
        return path.absolute()
    is_hub_id = isinstance(location, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", location, re.ASCII)
    if not is_hub_id or path.suffix in WEIGHT_SUFFIXES:
        raise FileNotFoundError(f"there is no file or folder {location}; give a checkpoint's path or its Hub id")
    return _download(str(location))


def _download(name: str) -> Path:
    hub = require("huggingface_hub", "transformers")
    other_weights = [f"*{suffix}" for suffix in WEIGHT_SUFFIXES[1:]] + [
        "*/*.safetensors",
        "consolidated*",
        *EXPORT_FOLDERS,
    ]
    try:
        folder = Path(hub.snapshot_download(name, ignore_patterns=other_weights))
        if not any(folder.glob("*.safetensors")):
            hub.snapshot_download(name, allow_patterns="pytorch_model*.bin")
    except Exception as error:  # The Hub's client raises its HTTP library's errors too.
        # Offline, a cache that `from_pretrained` filled counts as incomplete, for want of a README.
        cached = getattr(error, "snapshot_path", None)
        if cached is not None and any(Path(cached, usual).exists() for usual in USUAL_NAMES):
            return Path(cached)
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise FileNotFoundError(
            f"{name} is not a local folder, and fetching it from the Hub failed: {cause}"
        ) from error
    return folder


def find_weights_file(path: Path) -> tuple[Path, Path | None]:
    """The weights file or index, and the model's folder unless the file stands alone."""
    if not path.is_dir():
        belongs = path.name in USUAL_NAMES and (path.parent / CONFIG).exists()
        return path, path.parent if belongs else None
    found = [path / name for name in USUAL_NAMES if os.path.lexists(path / name)][:1]
    for pattern in ("[!.]*.safetensors.index.json", "[!.]*.safetensors"):
        found = found or sorted(path.glob(pattern))
    check_finished(path, bool(found))
    if not found:
        raise FileNotFoundError(
            f"{path} holds no {WEIGHTS}, pytorch_model.bin or index of shards; name the file itself"
        )
    if re.search(r"-\d+-of-\d+\.", found[0].name):
        raise FileNotFoundError(f"{path} has shards such as {found[0].name}, but no {INDEX}; download it again")
    if len(found) > 1:
        raise ValueError(f"{path} holds both {found[0].name} and {found[1].name}; name the one you mean")
    return found[0], path


def read_shards(path: Path) -> dict[Path, Contents]:
    """The contents of a weights file, or of every shard that an index lists."""
    if not path.exists():
        raise FileNotFoundError(f"{path} is a link to a file that is missing; download it again")
    if path.suffix != ".json":
        return {path: read_weights(path)}
    shard_of = read_json(path).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(shard, str) for shard in shard_of.values()):
        raise ValueError(f"{path} needs a weight_map from tensor names to file names; download it again")
    if len(shard_of) > MAX_TENSORS:
        raise ValueError(f"{path} lists {len(shard_of):,} tensors, over the limit of {MAX_TENSORS:,}")
    paths = {shard: _shard_path(path, shard) for shard in sorted(set(shard_of.values()))}
    shards = {shard: read_weights(shard) for shard in dict.fromkeys(paths.values())}
    for name, shard in shard_of.items():
        if name not in shards[paths[shard]].entries:
            raise ValueError(f"{path} says that {name} is in {shard}, which lacks it; download both again")
    for file, contents in shards.items():  # Where two shards hold a name, the index decides.
        for name in [name for name in contents.entries if name in shard_of and paths[shard_of[name]] != file]:
            del contents.entries[name]
    return shards


def _shard_path(index: Path, shard: str) -> Path:
    # The name is checked and not where links lead, since the Hub's cache links every file to a store beside it.
    name = PureWindowsPath(shard)  # It splits at both kinds of slash, and knows drives.
    if name.anchor or ".." in name.parts:
        raise ValueError(f"{index} points outside its folder, to {shard}; shards must lie beside their index")
    path = index.parent.joinpath(*name.parts)
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing, though {index.name} lists it; download it again")
    return path


def _holds_weights(name: str) -> bool:
    return name.lower().removesuffix(".index.json").endswith(WEIGHT_SUFFIXES)


def side_files(folder: Path) -> Iterator[tuple[Path, bool]]:
    """Each visible file's relative path, and whether a quantized copy of the model should have it too."""
    for parent, children, files in os.walk(folder):
        inside = Path(parent).relative_to(folder)
        # A folder with weights of its own is another export of the model, and its files belong to that.
        is_export = bool(inside.parts) and any(map(_holds_weights, files))
        children[:] = [] if is_export else sorted(name for name in children if not name.startswith("."))
        for name in sorted(name for name in files if not name.startswith(".")):
            if inside.parts or name not in QUANTIZATION_FILES:
                yield inside / name, not is_export and not _holds_weights(name)


def has_byte_order_mark(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix == ".json" and file.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_LE, codecs.BOM_BE))


def copy_side_file(source: Path, target: Path) -> None:
    """Copies the bytes, except that JSON loses a byte order mark, which transformers and servers reject."""
    if has_byte_order_mark(source):
        content = source.read_bytes()
        target.write_bytes(content.decode("utf-8-sig" if content.startswith(codecs.BOM_UTF8) else "utf-16").encode())
    else:
        shutil.copyfile(source, target)
