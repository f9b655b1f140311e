"""What is known of a server, and the planned export that it judges."""

import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mxtensor._checkpoint.entries import Entry
from mxtensor._checkpoint.schemes.base import Layout, Modules
from mxtensor._model.naming import ModelMap


class Export(NamedTuple):
    """A checkpoint as it will be written. No value has been read yet."""

    layout: Layout
    entries: Mapping[str, Entry]  # By stored name.
    origins: Mapping[str, str]  # The name that each entry had before any experts were split.
    names: ModelMap
    modules: Modules
    config: Mapping[str, Any]  # config.json, with its `quantization_config`.


class Server(NamedTuple):
    name: str  # As `--for` takes it.
    layouts: tuple[str, ...]  # Those that it reads, with the preferred one first.
    faults: Callable[[Export], Iterable[str]]  # What it would refuse or misread, each with a remedy.
    differences: Callable[[Export], Iterable[str]]  # Where it will load the export, but compute otherwise than we do.
    commands: Callable[[Export, str], list[list[str]]]  # The arguments of each command that it takes to serve a folder.
    caveats: Callable[[Export], Iterable[str]] = lambda export: ()  # Differences on some GPUs, told only if asked for.
    fuses: bool = False  # Whether it keeps one global scale for each set of fused layers.


class Verdict(NamedTuple):
    """What a server will make of an export."""

    faults: Sequence[str] = ()
    differences: Sequence[str] = ()
    commands: Callable[[str], list[list[str]]] | None = None  # None if it cannot serve it.

    def command(self, folder: Path) -> str | None:
        """A line for a POSIX shell."""
        if self.commands is None:
            return None
        path = f"./{folder}" if str(folder).startswith("-") else str(folder)  # Or it would be taken for an option.
        return " && ".join(map(shlex.join, self.commands(path)))
