"""`mxtensor.quantize_checkpoint`: from files to files."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import mxtensor
from mxtensor._checkpoint import kv_cache as caches
from mxtensor._checkpoint.calibrating import Calibrating, Calibration, as_if_calibrated, as_if_promoted, from_text
from mxtensor._checkpoint.card import Original, model_card
from mxtensor._checkpoint.consolidated import as_consolidated, as_transformers, unservable_weights
from mxtensor._checkpoint.drafts import pass_through, set_aside, take_in_draft_files
from mxtensor._checkpoint.entries import Entry
from mxtensor._checkpoint.experts import join_experts
from mxtensor._checkpoint.files.carrying import carried_files, replacement_notes
from mxtensor._checkpoint.files.folders import Location
from mxtensor._checkpoint.files.markdown import CARD
from mxtensor._checkpoint.files.target import Target
from mxtensor._checkpoint.fitting import (
    check_whole,
    listed,
    missing_layers,
    source_entries,
    unknown_scales,
    with_dense_tables,
    without_dynamic_nvfp4,
)
from mxtensor._checkpoint.planning import DEFAULT_SHARD_SIZE, Output, plan_output
from mxtensor._checkpoint.report import CheckpointReport
from mxtensor._checkpoint.schemes.base import Layout
from mxtensor._checkpoint.schemes.native import Native
from mxtensor._checkpoint.servers import check_shared_scales, family_layout, layouts_for, own_layout_notes, server_named
from mxtensor._checkpoint.settling import settled
from mxtensor._checkpoint.source import Checkpoint, open_checkpoint
from mxtensor._checkpoint.streaming import Quantization
from mxtensor._checkpoint.writing import Run, check_loadable, in_first_fitting, write_output
from mxtensor._extras import require
from mxtensor._formats import Format
from mxtensor._model.naming import ModelMap
from mxtensor._quantization.calibration.block import Steps
from mxtensor._quantization.choice import Filter, Formats
from mxtensor._quantization.convert import smoothing_steps
from mxtensor._quantization.plan import Request, checked_method
from mxtensor._quantization.report import ConvertedWeight


def quantize_checkpoint(
    source: Location,
    target: Location,
    format: Formats | None = None,
    to: str | None = None,
    *,
    server: str | None = None,
    activations: Formats | None = None,
    include: Filter = None,
    exclude: Filter = None,
    method: str | None = None,
    calibration: Calibration | None = None,
    encoding: str | None = None,
    bits_per_weight: float | None = None,
    head: str | Format | None = None,
    smooth: bool = False,
    kv_cache: str | None = None,
    device: Any = None,
    shard_size: int | str = DEFAULT_SHARD_SIZE,
    overwrite: bool = False,
    dry_run: bool = False,
    progress: bool = False,
) -> CheckpointReport:
    """Quantizes a checkpoint into a new folder, and reports on each weight.

    Tensors stream, and calibration holds one block of the model at a time. A call that was interrupted resumes when
    it is made again. Only "self" calibration, `bits_per_weight` and inseparable blocks load the whole model.

    Args:
        source: A folder, a weights file or a Hub id.
        target: The folder to write.
        format: As for `mxtensor.convert`. Without it, a packed source only changes layout.
        to, server, shard_size: As for `mxtensor.save`.
        activations, include, exclude, method, bits_per_weight, head, smooth: As for `mxtensor.convert`.
        calibration: Batches, a text file, "self" for text that the model writes, or a function of the model and
            its tokenizer that gives batches. The blocks are read only if the function runs the model.
        encoding: That of the calibration file, which is otherwise detected.
        kv_cache: "fp8" has servers keep their KV cache in FP8, under scales from `calibration`. With no `format`,
            it adds them to a packed source.
        device: Where calibration runs.
        overwrite: Replace the model in a target that is not empty.
        dry_run: Check the request, and report sizes and what calibration needs, but write nothing.
        progress: Show a progress bar, and say at the start what calibration needs.
    """
    reader = server_named(server)
    layouts = layouts_for(to, reader)
    calibration = from_text(calibration, encoding)
    streams = calibration is None and bits_per_weight is None
    request = Request(format, activations, include, exclude, checked_method(method, calibration is not None), head)
    steps = smoothing_steps(calibration is not None) if smooth else Steps()
    with_cache = caches.is_wanted(kv_cache, calibration is not None)
    only_cache = with_cache and format is None and bits_per_weight is None and not smooth
    request = request._replace(method=method) if only_cache else request
    checkpoint, folder = _open(source, format), Target.at(target, overwrite)
    _check_request(checkpoint, request, layouts[-1], streams or only_cache)
    if not streams and checkpoint.params is not None:
        checkpoint = as_transformers(checkpoint)
        checkpoint.notes.append("the model had to be loaded, so the result has transformers' names and config.json")
    drafters = take_in_draft_files(checkpoint)
    carried = carried_files(source, checkpoint.folder, checkpoint.watch, folder, drafters)
    folder.check_apart_from([*checkpoint.watch.stamps, *carried.copies.values()])
    folder.check_free()
    original = Original.read(carried.card, carried.hub_id)
    is_free = to is None and (reader is not None or not checkpoint.is_packed) and not (bits_per_weight or with_cache)
    own = _family_layout(checkpoint, request) if is_free else []
    work = _plan(checkpoint, request, (own or layouts)[-1], is_for_servers=not isinstance(layouts[0], Native))
    layouts = own + layouts
    if calibration is not None:
        work.forget_input_scales()
    caches.prepare(checkpoint, work, with_cache)

    def as_given(layout: Layout, entries: Mapping[str, Entry]) -> Output:
        cache = caches.to_write(checkpoint, work, layout)
        output = plan_output(entries, work.names, layout, checkpoint.config, shard_size, reader, cache)
        check_loadable(output, work.names, folder)
        output.metadata = checkpoint.metadata
        return as_consolidated(output, checkpoint, reader)

    def laid_out(entries: Mapping[str, Entry], layout: Layout) -> Output:
        return settled(entries, work.names, layout, partial(as_given, layout))

    planned = work.entries if calibration is None or only_cache else as_if_calibrated(work.entries)
    output = in_first_fitting(layouts, partial(laid_out, planned))
    if reader is not None and bits_per_weight is not None:
        in_first_fitting(layouts, partial(laid_out, as_if_promoted(planned, work.jobs)))
    elif not work.changes_values:
        check_shared_scales(output.entries, reader)
    replacement = folder.replacement([*carried.copies, *output.file_names()], carried.copies)
    with ExitStack() as stack:
        stage = None
        if not streams:
            calibrating = Calibrating(
                checkpoint, work, calibration, bits_per_weight, device, progress and not dry_run, steps
            )
            calibrating.state_needs(sum(map(output.size, output.entries)), dry_run)
            if not dry_run:
                stage = stack.enter_context(calibrating.results(folder))
                output = in_first_fitting(layouts, partial(laid_out, work.entries))
        if dry_run and bits_per_weight is not None:
            output.notes.append("a dry run does not choose layers for the size budget, so these sizes are the least")
        output.notes += output.verdict.differences
        output.copies = carried.copies
        if not dry_run:
            with _progress_bar(output, progress) as advance:
                run = Run(_fingerprint(checkpoint, output), work.errors, advance, checkpoint.watch)
                run.rewritten[CARD] = model_card(original, _report(checkpoint, work, output, folder.given, dry_run))
                replacement = write_output(output, folder, run, stage)
    output.notes += carried.notes + replacement_notes(replacement, output.file_names())
    output.copies = {name: path for name, path in output.copies.items() if name not in replacement.in_the_way}
    output.notes += original.notes() if CARD in output.copies else ()
    return _report(checkpoint, work, output, folder.given, dry_run)


def _open(source: Location, format: Formats | None) -> Checkpoint:
    """Other tools' FP8 is a model to quantize, unless it lies beside packed weights or only its layout changes."""
    checkpoint = open_checkpoint(source, keep_fp8=format is None)
    is_mixed = format is not None and checkpoint.is_packed
    return open_checkpoint(checkpoint.path, keep_fp8=True) if is_mixed else checkpoint


def _family_layout(checkpoint: Checkpoint, request: Request) -> list[Layout]:
    """It may leave layers dense that the usual one packs, but none that the request names."""
    names_layers = request.include is not None or request.head is not None or isinstance(request.format, Mapping)

    def entries_for(layout: Layout) -> Mapping[str, Entry]:
        work = _plan(replace(checkpoint, notes=[]), request, Native() if names_layers else layout, True)
        return join_experts(work.entries, work.names, [])

    return [] if checkpoint.cache else family_layout(checkpoint.config, entries_for)


def _plan(checkpoint: Checkpoint, request: Request, layout: Layout, is_for_servers: bool) -> Quantization:
    names = ModelMap(checkpoint.skeleton_or_guess())
    _check_source(checkpoint, names)
    entries = source_entries(checkpoint, names)
    entries = with_dense_tables(checkpoint, entries, names) if is_for_servers else entries
    if request.activations is None:
        entries = without_dynamic_nvfp4(checkpoint, entries, layout)
    if layout.joins_experts:
        entries = join_experts(entries, names, checkpoint.notes)
    drafts = set_aside(entries, names, request)
    work = Quantization(entries, names, request, layout, unservable_weights(checkpoint) if is_for_servers else {})
    if not any(entry.form.format for entry in work.entries.values()):
        reasons = "; ".join(f"{name}: {reason}" for name, reason in list(work.skipped.items())[:2])
        raise ValueError(f"no weight of {checkpoint.path} would be packed ({reasons or 'it has no matrices'})")
    pass_through(drafts, work)
    return work


def _check_source(checkpoint: Checkpoint, names: ModelMap) -> None:
    model: Any = names.model
    if names.host.library:
        check_whole(checkpoint, names)
        if scales := unknown_scales(checkpoint, names):
            checkpoint.notes.append(f"not applied, as the source's settings give them no meaning: {listed(scales)}")
        if names.host.library == "transformers" and model.can_generate():
            checkpoint.generation_config()
    elif (note := missing_layers(checkpoint)) is not None:
        checkpoint.notes.append(note)


def _check_request(checkpoint: Checkpoint, request: Request, layout: Layout, streams: bool) -> None:
    if request.format is None and not checkpoint.is_packed:
        raise ValueError(f"{checkpoint.path} is not packed yet, so it needs a format, such as nvfp4")
    if request.format is None and (any(choice is not None for choice in request) or not streams):
        raise ValueError(
            "without a format only the layout changes; give the format too, or leave out the other choices"
        )
    if layout.model_type not in (None, checkpoint.config.get("model_type")):
        raise ValueError(
            f"the {layout.name} layout is only for {layout.name} models, unlike {checkpoint.path}; choose another"
        )


def _fingerprint(checkpoint: Checkpoint, output: Output) -> str:
    """Changes with anything that could change a shard's bytes."""
    files = [(path.name, checkpoint.watch.stamps[path]) for path in checkpoint.files]
    forms = [(name, entry.form) for name, entry in output.entries.items()]
    facts = mxtensor.__version__, checkpoint.path.resolve(), files, output.layout.name, output.shards, forms
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


@contextmanager
def _progress_bar(output: Output, shown: bool) -> Iterator[Callable[[str], object]]:
    if not shown:
        yield lambda name: None
        return
    total = sum(map(output.size, output.entries))
    with require("tqdm.auto", "transformers").tqdm(total=total, unit="B", unit_scale=True, leave=False) as bar:
        yield lambda name: bar.update(output.size(name))


def _report(
    checkpoint: Checkpoint, work: Quantization, output: Output, folder: Path, dry_run: bool
) -> CheckpointReport:
    after: Counter[str] = Counter()
    for name, origin in output.origins.items():
        after[origin] += output.size(name)
    methods = {name: job.method for name, job in work.jobs.items()}
    layers = {
        name: ConvertedWeight.of(
            entry.form, checkpoint.size(work.sources[name]), after[name], methods.get(name), work.errors.get(name)
        )
        for name, entry in (work.entries | output.revised).items()
        if entry.form.format
    }
    return CheckpointReport(
        bytes_before=sum(map(checkpoint.size, checkpoint.entries.values())),
        bytes_after=sum(after.values()),
        converted=layers,
        skipped=work.skipped,
        target=str(folder),
        layout=output.layout.name,
        dry_run=dry_run,
        files=output.file_names(),
        notes=checkpoint.notes + work.notes() + own_layout_notes(output.layout, work.names) + output.notes,
        command=output.verdict.command(folder),
    )
