"""The table in which `mxtensor tune` stores the kernels and settings that beat the default on a device.

An entry only names its winner. That runs if it is among the kernel's own candidates for the very problem at hand,
so nothing that a file holds can reach a launch.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from mxtensor._backends.interface import Device, Kernel, Problem
from mxtensor._backends.native.programs import cache_folder, source_folder

TABLE_VERSION = 1
GPU_BACKENDS = ("native", "vendor", "triton")


def row_bucket(rows: int) -> int:
    """The most rows that share an entry with this many: 1, 8, and then each power of two."""
    return rows if rows <= 1 else max(1 << (rows - 1).bit_length(), 8)


def _key(problem: Problem, backends: Sequence[str]) -> str:
    """`backends` are the names in force. A winner among some backends may lose to the default of all."""
    p = problem
    operands = f"{p.dtype} as {p.a_format} times {p.format} {p.layout} to {p.out_dtype}"
    sizes = f"rows={row_bucket(p.rows)} columns={p.columns} depth={p.depth} groups={p.groups} across={p.across}"
    return f"{operands} {sizes} backends={','.join(sorted(backends))}"


def _entry(kernel: Kernel, settings: Hashable) -> dict[str, str]:
    return {"kernel": kernel.name, "settings": repr(settings)}


def all_settings(kernel: Kernel, problem: Problem) -> list[Hashable]:
    """A kernel's own settings, and then its other candidates."""
    return list(dict.fromkeys([kernel.settings(problem), *kernel.candidates(problem)]))


@cache
def _kernel_digest() -> str:
    sources = [path for backend in GPU_BACKENDS for path in (Path(__file__).parent / backend).glob("*.py")]
    sources += [path for path in source_folder().glob("*") if path.suffix in (".cu", ".h")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()


def _identity(device: Device) -> dict[str, str]:
    """All that a timing depends on. Cards of one model share it."""
    from mxtensor._backends.triton.support import triton_version

    return {
        "device": f"{device.name} {device.arch}, {device.processors} processors",
        "kernels": _kernel_digest(),
        "torch": str(torch.__version__),
        "triton": ".".join(map(str, triton_version() or ())),
        "runtime": str(torch.version.hip or torch.version.cuda),
    }


def _folder() -> Path:
    return cache_folder().with_name(f"tuning-v{TABLE_VERSION}")


def table_path(device: Device) -> Path:
    digest = hashlib.sha256(repr(_identity(device)).encode()).hexdigest()
    return _folder() / f"{device.arch}-{digest[:16]}.json"


def _read(device: Device) -> dict[str, object]:
    """A table that is missing, damaged or another device's has no entries."""
    if not os.path.isdir(_folder()):  # Most users never tune, and need not pay for the digest.
        return {}
    try:
        table = json.loads(table_path(device).read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    if not isinstance(table, dict) or table.get("identity") != _identity(device):
        return {}
    return table["entries"] if isinstance(table.get("entries"), dict) else {}


# A process reads each table once.
_entries = cache(_read)


def winner(problem: Problem, backends: Sequence[str], kernels: Iterable[Kernel]) -> Kernel | None:
    """The one of `kernels` that the table names, with the table's settings as its own."""
    if problem.operation != "product" or not problem.device.arch:
        return None
    entry = _entries(problem.device).get(_key(problem, backends))
    if not isinstance(entry, dict):
        return None
    kernel = next((each for each in kernels if each.name == entry.get("kernel")), None)
    if kernel is None or kernel.backend not in GPU_BACKENDS or kernel.declines(problem) is not None:
        return None
    matching = [settings for settings in all_settings(kernel, problem) if _entry(kernel, settings) == entry]
    return replace(kernel, settings=lambda problem: matching[0]) if matching else None


def check_writable(device: Device) -> None:
    try:
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=_folder()).close()
    except OSError as error:
        remedy = "set MXTENSOR_CACHE_DIR to a folder that you can write to"
        raise OSError(f"cannot write the table {table_path(device)} ({error.strerror}); {remedy}") from error


def store(problem: Problem, backends: Sequence[str], kernel: Kernel | None = None, settings: Hashable = None) -> None:
    """Enters a winner, or without one drops the problem's entry. Other entries stay, whoever wrote them."""
    from filelock import FileLock

    device, key = problem.device, _key(problem, backends)
    check_writable(device)
    path = table_path(device)
    with FileLock(path.with_suffix(".lock")), tempfile.TemporaryDirectory(dir=path.parent) as folder:
        entries = _read(device)
        entries.pop(key, None)
        if kernel is not None:
            entries[key] = _entry(kernel, settings)
        draft = Path(folder, path.name)
        draft.write_text(json.dumps({"identity": _identity(device), "entries": entries}, indent=1, sort_keys=True))
        draft.replace(path)
    _entries.cache_clear()
