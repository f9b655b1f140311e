"""Passes the layers of multi-token prediction through a quantization, from whichever file holds them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from mxtensor._checkpoint.entries import Entry
from mxtensor._checkpoint.files.containers import read_weights
from mxtensor._checkpoint.files.watch import Watch
from mxtensor._checkpoint.schemes.raw import decoded
from mxtensor._checkpoint.source import Checkpoint, assemble, read_config
from mxtensor._checkpoint.streaming import Quantization
from mxtensor._model.drafts import find_drafts, named_as_drafts
from mxtensor._model.naming import ModelMap
from mxtensor._quantization.plan import Request

FILES = "[!.]*.safetensors"
SHARED = ("embed_tokens.weight", "lm_head.weight")
REASON = "it is for multi-token prediction"


def take_in_draft_files(checkpoint: Checkpoint) -> list[Path]:
    """Adds the tensors of files such as mtp.safetensors, which no index lists. It returns those to copy as they are."""
    if checkpoint.folder is None:
        return []
    whole = []
    for path in sorted(checkpoint.folder.glob(FILES)):
        if "mtp" not in path.name.lower() or path in checkpoint.files:
            continue
        try:
            part, is_plain = _opened(path, checkpoint)
        except (OSError, ValueError) as error:
            checkpoint.notes.append(f"the result cannot draft with {path.name}: {error}")
            continue
        if named_as_drafts(part.entries):
            _add(part, checkpoint)
        elif is_plain:  # Its names are its own, so servers open it by its file's name.
            whole.append(path)
    return whole


def _opened(path: Path, checkpoint: Checkpoint) -> tuple[Checkpoint, bool]:
    """Also whether it can be read without the source's quantization settings."""
    watch = Watch()
    contents = read_weights(watch.add(path))
    is_plain = all(entry.form.dtype.itemsize > 1 for entry in contents.entries.values())
    settings = {} if is_plain else read_config(checkpoint.folder)[1]
    part = assemble(path, checkpoint.folder, {path: contents}, checkpoint.config, settings)
    return replace(part, watch=watch), is_plain


def _add(part: Checkpoint, checkpoint: Checkpoint) -> None:
    """Such a file may repeat the model's embeddings and head."""
    checkpoint.files.append(part.path)
    checkpoint.watch.stamps |= part.watch.stamps
    checkpoint.sizes = part.sizes | checkpoint.sizes
    repeated = {name for name in part.entries if name.endswith(SHARED)} - named_as_drafts(part.entries).keys()
    new = [name for name in part.entries if name not in checkpoint.entries and name not in repeated]
    checkpoint.entries |= {name: part.entries[name] for name in new}


def set_aside(entries: dict[str, Entry], names: ModelMap, request: Request) -> dict[str, Entry]:
    """Takes them out of `entries`. In a model of unknown class, `include` chooses among them as among any layers."""
    if request.include is not None and not names.host.library:
        return {}
    return {name: entries.pop(name) for name in find_drafts(entries, names)}


def pass_through(drafts: Mapping[str, Entry], work: Quantization) -> None:
    """Adds them to a quantization of the rest. They are never rounded.

    Under a new format, packed ones stay so only if everything has one scheme, which then applies under any name that a
    server gives them. Otherwise they are decoded, so that the ignore list can cover them.
    """
    schemes = {entry.form.recipe for entry in (*work.entries.values(), *drafts.values()) if entry.form.format}
    stays_packed = len(schemes) == 1 or work.request.format is None
    work.sources = {**work.sources, **drafts}
    for name, entry in drafts.items():
        work.entries[name] = entry = entry if stays_packed else decoded(entry)
        if entry.form.format is None and len(entry.form.shape) >= 2:
            work.skipped[name] = REASON
