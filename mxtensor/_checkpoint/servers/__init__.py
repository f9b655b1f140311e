"""What the programs that read our exports need of them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from mxtensor._checkpoint.entries import Entry, Form
from mxtensor._checkpoint.schemes import WRITABLE, writable_layout, writable_layouts
from mxtensor._checkpoint.schemes.base import Layout
from mxtensor._checkpoint.servers.base import Export, Server, Verdict
from mxtensor._checkpoint.servers.llama_cpp import LLAMA_CPP
from mxtensor._checkpoint.servers.modules import listed_modules
from mxtensor._checkpoint.servers.routing import with_routing
from mxtensor._checkpoint.servers.sglang import SGLANG
from mxtensor._checkpoint.servers.transformers import MARK, own_layout_notes, transformers_notes
from mxtensor._checkpoint.servers.vllm import VLLM
from mxtensor._quantization.scales import has_matrix_scales, served_scales, unshared_notes
from mxtensor._tensor import BlockScaledTensor

__all__ = [
    "MARK",
    "Export",
    "Server",
    "Verdict",
    "listed_modules",
    "own_layout_notes",
    "transformers_notes",
    "with_routing",
]

SERVERS = {server.name: server for server in (VLLM, SGLANG, LLAMA_CPP)}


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


def family_layout(config: Mapping[str, Any], entries_for: Callable[[Layout], Mapping[str, Entry]]) -> list[Layout]:
    """The layout of the model's own family, if it can hold the entries, since servers read that family in no other."""
    for layout in WRITABLE.values():
        if layout.model_type is not None and layout.model_type == config.get("model_type"):
            try:
                packed = {name: entry.form for name, entry in entries_for(layout).items() if entry.form.format}
                for name, form in packed.items():
                    layout.check(name, form)
            except ValueError:
                continue
            return [layout] if packed else []
    return []


def check_shared_scales(entries: Mapping[str, Entry], server: Server | None) -> None:
    """Reads weights that came packed. Those that we round share their scales, but other tools' may not."""
    if server is None or not server.fuses:
        return
    scaled = ((name, entry.read()) for name, entry in entries.items() if _has_one_scale(entry.form))
    scales = {name: served_scales(weight) for name, weight in scaled if isinstance(weight, BlockScaledTensor)}
    _refuse(server, [note.replace(", which were kept", "") for note in unshared_notes(scales)])


def _has_one_scale(form: Form) -> bool:
    return form.static_input or has_matrix_scales(form.format, form.shape, form.axis)


def _refuse(server: Server, faults: list[str]) -> None:
    if faults:
        others = f" (and {len(faults) - 1} more)" if faults[1:] else ""
        raise ValueError(f"{server.name} could not serve the result, so nothing was written: {faults[0]}{others}")


def review(export: Export, asked: Server | None) -> Verdict:
    """A server that was asked for refuses what it cannot load. Otherwise vLLM judges, and refuses nothing."""
    server = asked or VLLM
    if export.layout.name not in server.layouts:
        return Verdict()
    faults = list(dict.fromkeys(server.faults(export)))
    if asked:
        _refuse(server, faults or _task_faults(export))
    if faults or not (asked or export.names.host.library == "transformers") or _task_faults(export):
        return Verdict(faults)
    differences = [*server.differences(export), *(asked.caveats(export) if asked else ())]
    return Verdict((), list(dict.fromkeys(differences)), partial(server.commands, export))


def _task_faults(export: Export) -> list[str]:
    host = export.names.host
    sees_only = host.library == "transformers" and "text" not in getattr(host.model, "input_modalities", "text")
    is_described = export.config.keys() - {"quantization_config"}
    if host.library == "diffusers" or not is_described or (sees_only and not host.model.can_generate()):
        return ["it serves language models that a config.json describes, unlike this one; leave the server out"]
    return []
