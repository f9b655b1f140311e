"""Finds a checkpoint's files: in a folder, on their own, or on the Hugging Face Hub."""

import glob
import json
import os
import re
from functools import partial
from pathlib import Path, PureWindowsPath

from mxtensor._checkpoint.files.containers import MAX_TENSORS, Contents, opener, read_json, read_weights
from mxtensor._checkpoint.files.watch import Watch
from mxtensor._extras import require
from mxtensor._model.hosts.diffusers import PIPELINE_INDEX, DiffusersHost
from mxtensor._model.hosts.transformers import CONFIG

Location = str | os.PathLike[str]

MODELOPT_CONFIG = "hf_quant_config.json"
PARAMS = "params.json"  # Mistral's own folders have this in the place of config.json,
CONSOLIDATED = "consolidated"  # and this at the start of their weights' names.
MODULES = "modules.json"  # sentence-transformers' list of what follows the model, such as pooling and a projection.
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
DIFFUSERS_NAMES = tuple(DiffusersHost.weights_stem + end for end in (".safetensors", ".safetensors.index.json", ".bin"))
USUAL_NAMES = (WEIGHTS, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json", *DIFFUSERS_NAMES)
WEIGHT_SUFFIXES = tuple(".safetensors .bin .pt .pth .ckpt .gguf .onnx .onnx_data .h5 .msgpack .ot .tflite".split())
EXPORT_FOLDERS = ("original/*", "onnx/*", "openvino/*", "coreml/*", "runs/*")  # Common on the Hub, and never needed.
NOT_DOWNLOADED = (
    *(f"*{suffix}" for suffix in WEIGHT_SUFFIXES[1:]),
    "*/*.safetensors",
    "consolidated*",
    *EXPORT_FOLDERS,
)
STAGING = ".mxtensor-unfinished"  # Holds a target's files until all are written.
MOVING = "moving"  # Exists in it while the target holds a mixture of old and new files.


def locate(location: Location, revision: str | None = None, subfolder: str | None = None) -> Path:
    """The local file or folder, after downloading it if `location` is a Hub id."""
    path = Path(location).expanduser()
    if not path.exists():
        is_hub_id = isinstance(location, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", location, re.ASCII)
        if not is_hub_id or path.suffix in WEIGHT_SUFFIXES:
            raise FileNotFoundError(f"there is no file or folder {location}; give a checkpoint's path or its Hub id")
        path = _download(str(location), revision, Path(subfolder or ""))
    if subfolder and not (path / subfolder).is_dir():
        raise FileNotFoundError(f"{location} has no folder {subfolder}; check the subfolder's name")
    return (path / (subfolder or "")).absolute()


def _download(name: str, revision: str | None, subfolder: Path) -> Path:
    fetch = partial(require("huggingface_hub", "transformers").snapshot_download, name, revision=revision)
    inside = glob.escape(f"{subfolder.as_posix()}/") if subfolder.parts else ""
    try:
        folder = Path(fetch(allow_patterns=f"{inside}*", ignore_patterns=[inside + each for each in NOT_DOWNLOADED]))
        if not any((folder / subfolder).glob("*.safetensors")):
            fetch(allow_patterns=[f"{inside}pytorch_model*.bin", inside + DIFFUSERS_NAMES[-1]])
        has_weights = any((folder / subfolder / usual).exists() for usual in USUAL_NAMES)
        if not has_weights and (folder / subfolder / PARAMS).exists():
            fetch(allow_patterns=[f"{inside}{CONSOLIDATED}*.safetensors*"])
        if modules := module_folders(folder / subfolder):
            fetch(allow_patterns=[f"{inside}{glob.escape(module)}/*" for module in modules])
    except Exception as error:  # The Hub's client raises its HTTP library's errors too.
        # Offline, a cache that `from_pretrained` filled counts as incomplete, for want of a README.
        cached = getattr(error, "snapshot_path", None)
        if cached is not None and any(Path(cached, subfolder, usual).exists() for usual in USUAL_NAMES):
            return Path(cached)
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise FileNotFoundError(
            f"{name} is not a local folder, and fetching it from the Hub failed: {cause}"
        ) from error
    return folder


def module_folders(folder: Path) -> list[str]:
    """The folders of a sentence-transformers model's later modules. Their weights are part of this model."""
    try:
        paths = [module["path"] for module in json.loads((folder / MODULES).read_bytes())]
    except (OSError, ValueError, TypeError, KeyError, RecursionError):  # There is none, or it is another tool's file.
        return []
    return [path for path in paths if isinstance(path, str) and re.fullmatch(r"\w[\w.-]*", path)]


def left_on_the_hub(location: Location, folder: Path) -> list[str]:
    """The files of a Hub model that were not downloaded into `folder`."""
    if Path(location).expanduser().exists():
        return []
    try:
        names = require("huggingface_hub", "transformers").list_repo_files(str(location), revision=folder.name)
    except Exception:  # As when offline.
        return ["any other exports of the weights, which could not be listed"]
    return [name for name in names if not os.path.lexists(folder / name)]


def find_weights_file(path: Path) -> tuple[Path, Path | None]:
    """The weights file or index, and the model's folder unless the file stands alone."""
    if not path.is_dir():
        belongs = path.name in USUAL_NAMES and (path.parent / CONFIG).exists()
        return path, path.parent if belongs or is_consolidated(path) else None
    found = [path / name for name in USUAL_NAMES if os.path.lexists(path / name)][:1]
    for pattern in ("[!.]*.safetensors.index.json", "[!.]*.safetensors"):
        found = found or sorted(path.glob(pattern))
    if (path / STAGING / MOVING).exists() or ((path / STAGING).exists() and not found):
        raise ValueError(f"{path} is unfinished, since writing it was interrupted; run the same command again")
    if not found and (path / PIPELINE_INDEX).exists():
        parts = ", ".join(sorted(config.parent.name for config in path.glob(f"*/{CONFIG}")))
        raise ValueError(f"{path} is a pipeline; name the folder of one of its models ({parts})")
    if not found:
        raise FileNotFoundError(
            f"{path} holds no {WEIGHTS}, pytorch_model.bin or index of shards; name the file itself"
        )
    if re.search(r"-\d+-of-\d+\.", found[0].name):
        raise FileNotFoundError(f"{path} has shards such as {found[0].name}, but no {INDEX}; download it again")
    if len(found) > 1:
        raise ValueError(f"{path} holds both {found[0].name} and {found[1].name}; name the one you mean")
    return found[0], path


def is_consolidated(weights: Path) -> bool:
    """Whether a weights file, or an index, is all of a model in Mistral's own form."""
    names = (f"{CONSOLIDATED}.safetensors", f"{CONSOLIDATED}.safetensors.index.json")
    return weights.name in names and (weights.parent / PARAMS).exists()


def read_shards(path: Path, watch: Watch) -> dict[Path, Contents]:
    """The contents of a weights file, or of every shard that an index lists."""
    watch.add(path)
    if path.suffix != ".json":
        return {path: read_weights(path)}
    shard_of = read_json(path).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(shard, str) for shard in shard_of.values()):
        raise ValueError(f"{path} needs a weight_map from tensor names to file names; download it again")
    if len(shard_of) > MAX_TENSORS:
        raise ValueError(f"{path} lists {len(shard_of):,} tensors, over the limit of {MAX_TENSORS:,}")
    paths = {shard: _shard_path(path, shard) for shard in sorted(set(shard_of.values()))}
    opened = opener()
    shards = {shard: read_weights(watch.add(shard), opened) for shard in dict.fromkeys(paths.values())}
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
