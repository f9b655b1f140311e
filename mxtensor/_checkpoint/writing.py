"""Writes a planned checkpoint one tensor at a time, and puts it in the target's place."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from mxtensor._checkpoint.entries import Entry, Form
from mxtensor._checkpoint.files.containers import Contents, write_safetensors
from mxtensor._checkpoint.files.folders import CONFIG
from mxtensor._checkpoint.files.side_files import copy_side_file, mark_as_copied
from mxtensor._checkpoint.files.staging import Stage, staged
from mxtensor._checkpoint.files.target import Replacement, Target
from mxtensor._checkpoint.files.watch import Watch
from mxtensor._checkpoint.fitting import checked_loaders
from mxtensor._checkpoint.planning import Output
from mxtensor._checkpoint.schemes.base import OWN_LAYOUT, Layout
from mxtensor._checkpoint.source import assemble
from mxtensor._model.naming import ModelMap
from mxtensor._quantization.scales import served_scales, unshared_notes
from mxtensor._tensor import BlockScaledTensor


@dataclass
class Run:
    """What writing needs to know of the job that makes the tensors."""

    fingerprint: str | None = None  # The shards that an interrupted run with the same one finished are kept.
    errors: dict[str, float] = field(default_factory=dict)  # Fills as entries are read, and is kept with each shard.
    advance: Callable[[str], object] = lambda name: None
    sources: Watch = field(default_factory=Watch)
    rewritten: dict[str, bytes] = field(default_factory=dict)  # What takes the place of some of the copies.


def in_first_fitting(layouts: Sequence[Layout], attempt: Callable[[Layout], Output]) -> Output:
    """What `attempt` gives for the first layout that does not refuse, with a note on why the one before it did."""
    layout, *others = layouts
    try:
        return attempt(layout)
    except ValueError as error:
        if not others:
            raise
        reason = re.sub(f"(, or|;) {OWN_LAYOUT}$", "", str(error.__cause__ or error))
        refusal = error
    try:
        output = in_first_fitting(others, attempt)
    except ValueError:
        if others[-1].name == "mxtensor":
            raise
        raise refusal from refusal.__cause__  # A server's first choice says best what it lacks.
    if len(others) == 1 and output.layout.name == "mxtensor":
        output.notes.insert(0, f"this takes the mxtensor layout, which servers do not read, since {reason}")
    return output


def check_loadable(output: Output, names: ModelMap, target: Target) -> None:
    """Opens the planned files as `mxtensor.load` would, with stand-ins for their tensors."""

    def stand_in(name: str, form: Form) -> Entry:
        return Entry(form, lambda: form.blank().fill_(1), (name,))

    shards = {}
    for file in output.shards:
        forms, metadata = output.header(file)
        shards[Path(file)] = Contents({name: stand_in(name, form) for name, form in forms.items()}, metadata)
    config = json.loads(json.dumps(output.documents.get(CONFIG, {})))
    settings = config.pop("quantization_config", {})
    try:
        checked_loaders(assemble(target.given, None, shards, config, settings), names, [])
    except ValueError as error:
        remedy = "" if output.layout.name == "mxtensor" else " (the mxtensor layout may hold it)"
        raise ValueError(f"the result would not load{remedy}, so nothing was written: {error}") from error


def write_output(output: Output, target: Target, run: Run, opened: Stage | None = None) -> Replacement:
    """`opened` is the target's stage, if the caller holds that already."""
    scales: dict[str, list[object]] = {}
    with nullcontext(opened) if opened else staged(target, run.fingerprint) as stage:
        for file, members in output.shards.items():
            if _is_written(stage, file, run):
                for name in members:
                    run.advance(name)
            else:
                _write_shard(output, stage, file, run)
            facts = json.loads(stage.path(f"/facts/{file}").read_text())
            run.errors |= facts["errors"]
            scales |= facts["scales"]
        with run.sources.unchanged():
            for name, path in output.copies.items():
                with stage.writing(name) as draft:
                    if name in run.rewritten:
                        draft.write_bytes(run.rewritten[name])
                    else:
                        copy_side_file(path, draft)
                    mark_as_copied(draft, name)
            for name, content in output.documents.items():
                with stage.writing(name) as draft:
                    draft.write_bytes(json.dumps(content, indent=2).encode() + b"\n")
        replacement = stage.publish(output.file_names(), output.copies)
    output.notes += unshared_notes(scales)
    return replacement


def _is_written(stage: Stage, file: str, run: Run) -> bool:
    """A stage that holds a calibration outlives a change of layout, so each shard tells which run wrote it."""
    facts = stage.path(f"/facts/{file}")
    return stage.path(file).exists() and facts.exists() and json.loads(facts.read_text()).get("run") == run.fingerprint


def _write_shard(output: Output, stage: Stage, file: str, run: Run) -> None:
    members, layout, scales = output.shards[file], output.layout, {}

    def tensors(name: str) -> Iterator[tuple[str, Tensor]]:
        tensor = output.entries[name].read()
        if not isinstance(tensor, BlockScaledTensor):
            yield name, tensor
        else:
            yield from layout.encode(name, tensor)
            scales[name] = served_scales(tensor)
        run.advance(name)

    stage.path(f"/facts/{file}").unlink(missing_ok=True)
    with stage.writing(file) as draft, run.sources.unchanged():
        write_safetensors(draft, *output.header(file), (pair for name in members for pair in tensors(name)))
    origins = [output.origins[name] for name in members]
    measured = {origin: run.errors[origin] for origin in origins if origin in run.errors}
    with stage.writing(f"/facts/{file}") as draft:
        draft.write_text(json.dumps({"run": run.fingerprint, "errors": measured, "scales": scales}))
