"""Notices when a file changes between the reading of its header and that of its last tensor."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    # Copying tools can set the time of modification, but not that of the last change.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


class Watch:
    def __init__(self) -> None:
        self.stamps: dict[Path, tuple[int, ...] | None] = {}

    def add(self, path: Path) -> Path:
        """Call it before the first read. A file that does not exist must go on not existing."""
        self.stamps.setdefault(path, _stamp(path))
        return path

    def check(self) -> None:
        for path, stamp in self.stamps.items():
            if _stamp(path) != stamp:
                raise ValueError(f"{path} changed while it was read; let whatever writes it finish, and try again")

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raises after a block during which a file changed, in place of any other error that the change caused."""
        try:
            yield
        except Exception:
            self.check()
            raise
        self.check()
