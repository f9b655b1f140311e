"""The folder that a checkpoint is written to: whether it may be, and what becomes of the files that it holds."""

from __future__ import annotations

import filecmp
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mxtensor._checkpoint.files.folders import CONFIG, MOVING, STAGING, Location
from mxtensor._checkpoint.files.markdown import CARD, is_unedited_card
from mxtensor._checkpoint.files.side_files import CHECKPOINT_FILES, REFERRED_TO, SETTINGS, TEMPLATES, was_copied

NEVER_THE_USERS = (STAGING, "lost+found")


class Replacement(NamedTuple):
    """The files that a target holds, by relative name."""

    removed: list[str]
    kept: list[str]
    in_the_way: list[str]  # The user's own files, of a name that a side file has too.


@dataclass(frozen=True)
class Target:
    given: Path
    path: Path  # With no link or `..` left, though parts of it may not exist yet. Every decision is about this one.
    overwrite: bool
    keeps_side_files: bool  # Whether the old model's tokenizer and the like serve the new one too.

    @staticmethod
    def at(location: Location, overwrite: bool, keeps_side_files: bool = False) -> Target:
        given = Path(location).expanduser()
        return Target(given, Path(os.path.realpath(given)), overwrite, keeps_side_files)

    def check_apart_from(self, sources: Iterable[Path]) -> None:
        """Raises if the target holds, at any depth, one of these files or a link on the way to one."""
        if not self.path.is_dir():
            return
        seen: set[Path] = set()
        for source in filter(os.path.exists, sources):
            folders = {folder for place in _waypoints(source) for folder in place.parents} - seen
            if any(map(self.path.samefile, folders)):
                raise ValueError(f"the target {self.given} holds the source's {source.name}; name another folder")
            seen |= folders

    def check_free(self) -> None:
        """Raises unless the folder may be written now. That can change, so it is asked again under the lock."""
        if not os.path.lexists(self.path):
            return
        if not self.path.is_dir():
            raise FileExistsError(f"the target {self.given} is a file; name a new or empty folder")
        if (self.path / STAGING).is_symlink():
            raise FileExistsError(f"{self.given / STAGING} is a link, where mxtensor needs a folder; remove it")
        occupied = any(name not in NEVER_THE_USERS for name in os.listdir(self.path))
        if occupied and not self.overwrite and not (self.path / STAGING / MOVING).exists():
            raise FileExistsError(
                f"the target {self.given} is not empty; name another folder, or replace its checkpoint with "
                "--overwrite (overwrite=True in Python)"
            )

    def replacement(self, written: Collection[str], copies: Mapping[str, Path]) -> Replacement:
        """What writing these files, of which some are copies, does to the old ones. It changes nothing."""
        plan = Replacement([], [], [])
        folders = {parent.as_posix() for name in written for parent in Path(name).parents}
        for name in _files(self.path, folders):
            if self._is_the_old_models(name):
                plan.removed.append(name)
            elif name not in written:
                plan.kept.append(name)
            elif name in copies and not REFERRED_TO.fullmatch(name) and not _are_equal(self.path / name, copies[name]):
                plan.in_the_way.append(name)
            elif not _is_folder(self.path / name):
                plan.removed.append(name)
        for name in written:
            self._check_room(name, plan.removed)
        plan.removed.sort(key=lambda name: name != CONFIG)  # Without it, what is left no longer looks like a model.
        return plan

    def _is_the_old_models(self, name: str) -> bool:
        if CHECKPOINT_FILES.fullmatch(name):
            return not _is_folder(self.path / name)
        if self.keeps_side_files or _is_folder(self.path / name):
            return False
        if name == CARD and is_unedited_card(self.path / name):
            return True
        is_linked_folder = name == TEMPLATES  # Only the link goes.
        return bool(SETTINGS.fullmatch(name)) or is_linked_folder or was_copied(self.path / name, name)

    def _check_room(self, name: str, removed: Collection[str]) -> None:
        """Writing through a link would change files outside the target."""
        for parent in Path(name).parents[:-1]:
            path = self.path / parent
            if os.path.lexists(path) and not _is_folder(path) and parent.as_posix() not in removed:
                raise FileExistsError(f"{self.given / parent} is in the way of the folder for {name}; move it")
        if _is_folder(self.path / name):
            raise FileExistsError(f"the folder {self.given / name} is in the way of a file of that name; move it")


def _waypoints(path: Path) -> Iterator[Path]:
    """Where a file really is, and where each link is that leads to it."""
    yield Path(os.path.realpath(path))
    for step in (path, *path.parents):
        if step.is_symlink():
            folder = Path(os.path.realpath(step.parent))
            yield folder / step.name
            yield from _waypoints(folder / step.readlink())


def _files(folder: Path, entered: Collection[str], inside: str = "") -> Iterator[str]:
    """The names in a folder. A folder inside counts as one, unless it is to be entered or holds a copy of ours."""
    for name in sorted(os.listdir(folder / inside)) if folder.is_dir() else ():
        name = inside + name
        if name in NEVER_THE_USERS:
            continue
        if _is_folder(folder / name) and (name in entered or name == TEMPLATES or _holds_a_copy(folder, name)):
            yield from _files(folder, entered, f"{name}/")
        else:
            yield name


def _holds_a_copy(root: Path, folder: str) -> bool:
    """Hidden folders never do."""
    if Path(folder).name.startswith("."):
        return False
    paths = (Path(parent, name) for parent, _, names in os.walk(root / folder) for name in names)
    return any(was_copied(path, path.relative_to(root).as_posix()) for path in paths)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _are_equal(left: Path, right: Path) -> bool:
    return left.is_file() and right.is_file() and filecmp.cmp(left, right, shallow=False)
