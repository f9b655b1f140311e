"""What the programs that read our exports need of them."""

from functools import partial

from mxtensor._checkpoint.schemes import writable_layout, writable_layouts
from mxtensor._checkpoint.schemes.base import Layout
from mxtensor._checkpoint.servers.base import Export, Server, Verdict
from mxtensor._checkpoint.servers.llama_cpp import LLAMA_CPP
from mxtensor._checkpoint.servers.modules import listed_modules
from mxtensor._checkpoint.servers.transformers import MARK, own_layout_notes, transformers_notes
from mxtensor._checkpoint.servers.vllm import VLLM

__all__ = ["MARK", "Export", "Server", "Verdict", "listed_modules", "own_layout_notes", "transformers_notes"]

SERVERS = {server.name: server for server in (VLLM, LLAMA_CPP)}


def server_named(name: str | None) -> Server | None:
    if name is None:
        return None
    if str(name).lower() not in SERVERS:
        raise ValueError(f"unknown server {name!r}; choose from {', '.join(SERVERS)}")
    return SERVERS[name.lower()]


def layouts_for(to: str | None, server: Server | None) -> list[Layout]:
    """The layouts to try in turn."""
    if server is None:
        return writable_layouts(to)
    if to is None:
        return [layout for layout in map(writable_layout, server.layouts) if layout.model_type is None]
    layout = writable_layout(to)
    if layout.name not in server.layouts:
        raise ValueError(
            f"{server.name} does not read the {layout.name} layout; "
            f"leave the layout out, or choose from {', '.join(server.layouts)}"
        )
    return [layout]


def review(export: Export, asked: Server | None) -> Verdict:
    """A server that was asked for refuses what it cannot load. Otherwise vLLM judges, and refuses nothing."""
    server = asked or VLLM
    if export.layout.name not in server.layouts:
        return Verdict()
    faults = list(dict.fromkeys(server.faults(export)))
    if asked and faults:
        others = f" (and {len(faults) - 1} more)" if faults[1:] else ""
        raise ValueError(f"{server.name} could not serve the result, so nothing was written: {faults[0]}{others}")
    if faults or not (asked or export.names.host.library == "transformers"):
        return Verdict(faults)
    return Verdict((), list(dict.fromkeys(server.differences(export))), partial(server.commands, export))
