"""A target folder that never looks complete before it is.

Files are made under other names in a hidden folder inside the target, and moved out at the end. A lock in that folder
is held from the last look at what the target holds until the last file is in place.
"""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from mxtensor._checkpoint.files.folders import MOVING, STAGING
from mxtensor._checkpoint.files.target import Replacement, Target

LOCK = "lock"
OLD = "old-"  # Starts the name of a folder of files that are being replaced.
SCRATCH = "scratch"
FINGERPRINT = "/fingerprint"  # No file of a checkpoint can have this name.


class Stage:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.folder = target.path / STAGING

    def path(self, name: str) -> Path:
        """Where the file `name` waits. No loader would take it for part of a model."""
        return self.folder / hashlib.sha256(os.fsencode(name)).hexdigest()[:24]

    def scratch(self) -> Path:
        """An empty folder, for files that no later run wants."""
        shutil.rmtree(self.folder / SCRATCH, ignore_errors=True)
        (self.folder / SCRATCH).mkdir()
        return self.folder / SCRATCH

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
            raise OSError(
                error.errno, f"cannot write {self.target.given / name.lstrip('/')}: {error.strerror}; {remedy}"
            ) from error
        finally:
            draft.unlink(missing_ok=True)

    def publish(self, names: Sequence[str], copies: Mapping[str, Path]) -> Replacement:
        """Replaces any old checkpoint with these files, in order. Loaders look first for the last."""
        self.target.check_free()  # Other programs do not take the lock.
        plan, folder = self.target.replacement(names, copies), self.target.path
        # The old files are only set aside, which is quick and can be undone. They may be the one copy of a model.
        aside = Path(tempfile.mkdtemp(prefix=OLD, dir=self.folder))
        moves = [(folder / name, aside / name) for name in plan.removed]
        moves += [(self.path(name), folder / name) for name in names if name not in plan.in_the_way]
        had_a_model = bool(plan.removed) and not (self.folder / MOVING).exists()
        (self.folder / MOVING).touch()
        try:
            for source, destination in moves:
                destination.parent.mkdir(parents=True, exist_ok=True)
                source.replace(destination)
        except BaseException:
            if had_a_model:
                self._undo(moves)
            raise
        (self.folder / MOVING).unlink()
        for name in plan.removed:
            for parent in Path(name).parents[:-1]:
                with suppress(OSError):  # Unless it is empty now.
                    (folder / parent).rmdir()
        return plan

    def _undo(self, moves: Sequence[tuple[Path, Path]]) -> None:
        """If this fails too, the target stays marked as unfinished, with its old files set aside."""
        with suppress(OSError):
            for source, destination in reversed(moves):
                if os.path.lexists(destination) and not os.path.lexists(source):
                    destination.replace(source)
            (self.folder / MOVING).unlink()

    def forget_unless(self, fingerprint: str | None) -> None:
        """Drops what an earlier run left, unless it was doing the very same job."""
        record = self.path(FINGERPRINT)
        if fingerprint is not None and record.exists() and record.read_text() == fingerprint:
            return
        record.unlink(missing_ok=True)
        self.clear(with_old_files=False)
        with self.writing(FINGERPRINT) as draft:
            draft.write_text(fingerprint or "")

    def clear(self, with_old_files: bool) -> None:
        for path in self.folder.iterdir():
            if path.name.startswith(OLD):
                if with_old_files:
                    shutil.rmtree(path)
            elif path.name == SCRATCH and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name not in (MOVING, LOCK):
                path.unlink()


@contextmanager
def staged(target: Target, fingerprint: str | None) -> Iterator[Stage]:
    stage = Stage(target)
    lock = _acquired_lock(stage)
    is_unfinished = False
    try:
        target.check_free()
        is_unfinished = True
        target.given.mkdir(parents=True, exist_ok=True)  # The name must work as it was spelled, as in new/../out.
        stage.forget_unless(fingerprint)
        yield stage
        stage.clear(with_old_files=True)
        is_unfinished = False
    finally:
        with suppress(OSError):  # Once it is released, the file may be the next writer's.
            (stage.folder / LOCK).unlink()
        lock.release()
        if not is_unfinished:
            with suppress(OSError):  # Unless it holds another run's work.
                stage.folder.rmdir()


def _acquired_lock(stage: Stage) -> BaseFileLock:
    stage.folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(stage.folder / LOCK)
    try:
        lock.acquire(blocking=False)
    except (Timeout, FileNotFoundError):  # The second, if the holder has just removed the folder.
        raise FileExistsError(
            f"another process is writing {stage.target.given}; wait for it, or name another folder"
        ) from None
    return lock
