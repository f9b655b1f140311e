"""List a checkpoint's tensors, with their formats and sizes."""

import argparse
import json
from typing import Any

from mxtensor._checkpoint.entries import Form, dtype_name
from mxtensor._checkpoint.source import Checkpoint, open_checkpoint
from mxtensor._cli.options import add_shared
from mxtensor._quantization.report import folded, format_bytes, format_shape, format_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a folder, a safetensors or PyTorch file, or an id on the Hugging Face Hub")
    parser.add_argument("--check", action="store_true", help="also read every packed weight, to find invalid scales")
    add_shared(parser, "--all", "--json")


def run(options: argparse.Namespace) -> None:
    checkpoint = open_checkpoint(options.checkpoint)
    if options.check:
        for entry in checkpoint.entries.values():
            if entry.form.format:
                entry.read()
    facts = _facts(checkpoint)
    print(json.dumps(facts, indent=2) if options.json else _table(checkpoint, facts, options.all))


def _facts(checkpoint: Checkpoint) -> dict[str, Any]:
    entries = checkpoint.entries
    tensors = {name: {**_describe(entry.form), "bytes": checkpoint.size(entry)} for name, entry in entries.items()}
    return {
        "version": 1,
        "layout": checkpoint.layout.name,
        "model_type": checkpoint.config.get("model_type"),
        "files": [path.name for path in checkpoint.files],
        "values": sum(entry.form.values for entry in entries.values()),
        "bytes": sum(checkpoint.sizes.values()),
        "tensors": tensors,
        "notes": checkpoint.notes,
    }


def _describe(form: Form) -> dict[str, Any]:
    return {
        "shape": form.shape,
        "dtype": dtype_name(form.dtype),
        "format": form.format and form.format.name,
        "activations": form.activations and form.activations.name,
        "static_input_scale": form.static_input,
    }


def _table(checkpoint: Checkpoint, facts: dict[str, Any], each: bool) -> str:
    entries, rows = checkpoint.entries, [("tensor", "count", "shape", "format", "size")]
    for (label, _), names in folded(entries, lambda name: entries[name].form, each).items():
        entry, size = entries[names[0]], sum(facts["tensors"][name]["bytes"] for name in names)
        is_scaled = entry.form.format is None and len(entry.stored) > 1
        scaled = "decoded" if checkpoint.layout.name == "mlx" else "scaled fp8"
        recipe = scaled if is_scaled else entry.form.recipe + (" (static)" if entry.form.static_input else "")
        rows.append((label, str(len(names)), format_shape(entry.form.shape), recipe, format_bytes(size)))
    packed, bits = (
        sum(bool(entry.form.format) for entry in entries.values()),
        8 * facts["bytes"] / max(facts["values"], 1),
    )
    summary = (
        f"{facts['model_type'] or 'unknown model'}, {facts['layout']} layout: {len(entries)} tensors, {packed} packed, "
        f"{facts['values']:,} values in {format_bytes(facts['bytes'])} ({bits:.2f} bits a value)"
    )
    return "\n".join([format_table(rows), "", *(f"note: {note}" for note in checkpoint.notes), summary])
