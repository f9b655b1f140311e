"""Decides which of a source's other files go into its quantized copy, and reports on every one that does not."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from mxtensor._checkpoint.files.folders import Location, left_on_the_hub
from mxtensor._checkpoint.files.markdown import CARD
from mxtensor._checkpoint.files.side_files import CHECKPOINT_FILES, is_part_of_a_model, side_files
from mxtensor._checkpoint.files.target import Replacement, Target
from mxtensor._checkpoint.files.watch import Watch

MOST_KEPT_NAMED = 20
SCORES = re.compile(r"(all|eval|test|predict)_results\.json")  # As transformers' Trainer saves them.
IN_HUB_CACHE = re.compile(r"/models--(\w[\w.-]*?)--(\w[\w.-]*)/snapshots/[0-9a-f]{40}(/|$)", re.ASCII)


class Carried(NamedTuple):
    copies: dict[str, Path]
    notes: list[str]
    card: Path | None = None  # The source's own, which is written anew and not copied.
    hub_id: str | None = None


def carried_files(
    location: Location, folder: Path | None, watch: Watch, target: Target, also: Collection[Path] = ()
) -> Carried:
    """It also watches those that are part of the model. A log beside them may well grow.

    `also` has files of weights that are to be copied all the same.
    """
    if folder is None:
        return Carried({}, [])
    copies = {}
    ignored = set(watch.stamps)  # The weights and their configuration.
    ignored |= {Path(f"{path}.index.json") for path in ignored}  # MLX writes one for a single file too.
    if target.path.is_relative_to(folder.resolve()):
        ignored.add(folder / target.path.relative_to(folder.resolve()))
    left: dict[str, list[str]] = {}
    for path, reason in side_files(folder, ignored):
        name = path.as_posix()
        if reason is None and CHECKPOINT_FILES.fullmatch(name):
            reason = "they describe the old weights"
        if reason is None and SCORES.fullmatch(name):
            reason = "they hold the original's scores"
        if reason is not None and folder / path not in also:
            left.setdefault(reason, []).append(name)
            continue
        copies[name] = folder / path
        if is_part_of_a_model(name):
            watch.add(folder / path)
    if remote := left_on_the_hub(location, folder):
        left["they were not downloaded"] = remote
    hidden_last = sorted(left.items(), key=lambda item: item[1][0].startswith("."))
    notes = [f"not copied, as {reason}: {', '.join(names)}" for reason, names in hidden_last]
    # The Hub reads the card only under its exact name.
    card = next((copies.pop(name) for name in (CARD, *copies) if name in copies and name.lower() == CARD.lower()), None)
    hub_id = _hub_id(folder)
    if card or hub_id:
        copies[CARD] = card or folder / CARD
    return Carried(copies, notes, card, hub_id)


def _hub_id(folder: Path) -> str | None:
    """Only the Hub's cache tells it. `_name_or_path` in config.json names what the model was trained from."""
    cached = IN_HUB_CACHE.search(folder.resolve().as_posix())
    return cached and f"{cached[1]}/{cached[2]}"


def replacement_notes(replacement: Replacement, written: list[str]) -> list[str]:
    notes = []
    if replacement.in_the_way:
        notes.append(f"not copied, as the target has its own: {', '.join(replacement.in_the_way)}")
    if removed := [
        name for name in replacement.removed if name not in written and not CHECKPOINT_FILES.fullmatch(name)
    ]:
        notes.append(f"removed with the target's old model: {', '.join(removed)}")
    if kept := replacement.kept:
        others = f" and {len(kept) - MOST_KEPT_NAMED} more" if len(kept) > MOST_KEPT_NAMED else ""
        notes.append(f"left in the target: {', '.join(kept[:MOST_KEPT_NAMED])}{others}")
    return notes
