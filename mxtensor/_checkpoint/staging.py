"""A target folder that never looks complete before it is.

Files are made under other names in a hidden folder inside the target, and moved out at the end.
"""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

STAGING = ".mxtensor-unfinished"
MOVING = "moving"  # Exists while the target holds a mixture of old and new files.
LOCK = "lock"
FINGERPRINT = "fingerprint"
OLD_CHECKPOINT = (
    "config.json",
    "hf_quant_config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "pytorch_model-*-of-*.bin",
)


def check_finished(folder: Path, has_weights: bool) -> None:
    if (folder / STAGING / MOVING).exists() or ((folder / STAGING).exists() and not has_weights):
        raise ValueError(f"{folder} is unfinished, since writing it was interrupted; run the same command again")


def check_target(folder: Path, overwrite: bool, sources: Iterable[Path] = ()) -> None:
    if not os.path.lexists(folder):
        return
    if not folder.is_dir():
        raise FileExistsError(f"the target {folder} is a file; name a new or empty folder")
    for source in sources:
        if folder.samefile(source.parent) or folder.samefile(source.resolve().parent):
            raise ValueError(f"the target {folder} holds the source's {source.name}; name another folder")
    occupied = any(path.name not in (STAGING, "lost+found") for path in folder.iterdir())
    if occupied and not overwrite and not (folder / STAGING / MOVING).exists():
        raise FileExistsError(
            f"the target {folder} is not empty; name another folder, or replace its checkpoint with --overwrite "
            "(overwrite=True in Python)"
        )


class Stage:
    def __init__(self, target: Path) -> None:
        self.target, self.folder = target, target / STAGING

    def path(self, name: str) -> Path:
        """Where the file `name` waits. No loader would take it for part of a model."""
        return self.folder / hashlib.sha256(os.fsencode(name)).hexdigest()[:24]

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """A path to write, which becomes `path(name)` only once it is whole."""
        draft = self.folder / "draft"
        try:
            yield draft
            with draft.open("ab") as file:
                os.fsync(file.fileno())
            draft.replace(self.path(name))
        except OSError as error:
            if error.errno is None or (
                error.filename and str(draft) not in (str(error.filename), str(error.filename2))
            ):
                raise
            remedy = "nothing is lost, so make room if the disk is full and run the same command again"
            raise OSError(error.errno, f"cannot write {self.target / name}: {error.strerror}; {remedy}") from error
        finally:
            draft.unlink(missing_ok=True)

    def publish(self, names: Sequence[str]) -> None:
        """Replaces any old checkpoint with these files, in order. Loaders look first for the last."""
        (self.folder / MOVING).touch()
        for pattern in OLD_CHECKPOINT:
            for path in self.target.glob(pattern):
                path.unlink()
        for name in names:
            (self.target / name).parent.mkdir(parents=True, exist_ok=True)
            self.path(name).replace(self.target / name)
        (self.folder / MOVING).unlink()

    def forget_unless(self, fingerprint: str | None) -> None:
        """Drops what an earlier run left, unless it was doing the very same job."""
        record = self.path(FINGERPRINT)
        if fingerprint is not None and record.exists() and record.read_text() == fingerprint:
            return
        record.unlink(missing_ok=True)
        for path in self.folder.iterdir():
            if path.name not in (MOVING, LOCK):
                path.unlink()
        with self.writing(FINGERPRINT) as draft:
            draft.write_text(fingerprint or "")


@contextmanager
def staged(target: Path, fingerprint: str | None) -> Iterator[Stage]:
    stage = Stage(target)
    stage.folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(stage.folder / LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise FileExistsError(f"another process is writing {target}; wait for it, or name another folder") from None
    try:
        stage.forget_unless(fingerprint)
        yield stage
    finally:
        lock.release()
    shutil.rmtree(stage.folder)
