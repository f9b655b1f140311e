"""`mxtensor.quantize_checkpoint`: from files to files. Only calibration or a size budget loads the whole model."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

import mxtensor
from mxtensor._checkpoint import kv_cache as caches
from mxtensor._checkpoint.card import Original, model_card
from mxtensor._checkpoint.consolidated import as_consolidated, as_transformers, unservable_weights
from mxtensor._checkpoint.drafts import pass_through, set_aside, take_in_draft_files
from mxtensor._checkpoint.entries import Entry
from mxtensor._checkpoint.experts import join_experts
from mxtensor._checkpoint.files.carrying import carried_files, replacement_notes
from mxtensor._checkpoint.files.folders import Location
from mxtensor._checkpoint.files.markdown import CARD
from mxtensor._checkpoint.files.target import Target
from mxtensor._checkpoint.files.tokenizer import load_tokenizer
from mxtensor._checkpoint.fitting import check_whole, missing_layers, source_entries, with_dense_tables
from mxtensor._checkpoint.loading import load_model
from mxtensor._checkpoint.planning import DEFAULT_SHARD_SIZE, Output, plan_output
from mxtensor._checkpoint.report import CheckpointReport
from mxtensor._checkpoint.schemes.base import Layout
from mxtensor._checkpoint.schemes.native import Native
from mxtensor._checkpoint.servers import layouts_for, own_layout_notes, server_named
from mxtensor._checkpoint.settling import settled
from mxtensor._checkpoint.source import Checkpoint, open_checkpoint
from mxtensor._checkpoint.streaming import ErrorMeter, Quantization
from mxtensor._checkpoint.writing import Run, check_loadable, in_first_fitting, write_output
from mxtensor._extras import require
from mxtensor._formats import Format, takes_static_scale
from mxtensor._model.naming import ModelMap
from mxtensor._quantization.calibration.calibrate import uses_data
from mxtensor._quantization.calibration.kv_cache import cache_scales
from mxtensor._quantization.calibration.text import calibration_batches
from mxtensor._quantization.choice import Filter, Formats
from mxtensor._quantization.convert import carry_out
from mxtensor._quantization.plan import Plan, Request, checked_method
from mxtensor._quantization.report import ConvertedWeight
from mxtensor._tensor import BlockScaledTensor

Calibration = Iterable[Any] | Location | Callable[[Any, Any], Iterable[Any]]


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
    kv_cache: str | None = None,
    device: Any = None,
    shard_size: int | str = DEFAULT_SHARD_SIZE,
    overwrite: bool = False,
    dry_run: bool = False,
    progress: bool = False,
) -> CheckpointReport:
    """Quantizes a checkpoint into a new folder, and reports on each weight.

    Only `calibration` and `bits_per_weight` load the model. Otherwise tensors stream, and a call that was
    interrupted resumes when it is made again.

    Args:
        source: A folder, a weights file or a Hub id.
        target: The folder to write.
        format: As for `mxtensor.convert`. Without it, a packed source only changes layout.
        to, server, shard_size: As for `mxtensor.save`.
        activations, include, exclude, method, bits_per_weight, head: As for `mxtensor.convert`.
        calibration: Batches, a text file, "self" for text that the model writes, or a function of the model and
            its tokenizer that gives batches.
        encoding: That of the calibration file, which is otherwise detected.
        kv_cache: "fp8" has servers keep their KV cache in FP8, under scales from `calibration`. With no `format`,
            it adds them to a packed source.
        device: Where the model is loaded, if it is.
        overwrite: Replace the model in a target that is not empty.
        dry_run: Check the request and report sizes, but write nothing.
        progress: Show a progress bar.
    """
    reader = server_named(server)
    layouts = layouts_for(to, reader)
    calibration = from_text(calibration, encoding)
    streams = calibration is None and bits_per_weight is None
    request = Request(format, activations, include, exclude, checked_method(method, calibration is not None), head)
    with_cache = caches.is_wanted(kv_cache, calibration is not None)
    only_cache = with_cache and format is None and bits_per_weight is None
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
    work = _plan(checkpoint, request, layouts[-1], is_for_servers=not isinstance(layouts[0], Native))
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
    replacement = folder.replacement([*carried.copies, *output.file_names()], carried.copies)
    if not streams and not dry_run:
        convert_in_memory(checkpoint, work, calibration, bits_per_weight, device)
        output = in_first_fitting(layouts, partial(laid_out, work.entries))
    if dry_run and bits_per_weight is not None:
        output.notes.append("a dry run does not choose layers for the size budget, so these sizes are the least")
    output.notes += output.verdict.differences
    output.copies = carried.copies
    if not dry_run:
        with _progress_bar(output, progress) as advance:
            run = Run(_fingerprint(checkpoint, output) if streams else None, work.errors, advance, checkpoint.watch)
            run.rewritten[CARD] = model_card(original, _report(checkpoint, work, output, folder.given, dry_run))
            replacement = write_output(output, folder, run)
    output.notes += carried.notes + replacement_notes(replacement, output.file_names())
    output.copies = {name: path for name, path in output.copies.items() if name not in replacement.in_the_way}
    output.notes += original.notes() if CARD in output.copies else ()
    return _report(checkpoint, work, output, folder.given, dry_run)


def _open(source: Location, format: Formats | None) -> Checkpoint:
    """Other tools' FP8 is a model to quantize, unless it lies beside packed weights or only its layout changes."""
    checkpoint = open_checkpoint(source, keep_fp8=format is None)
    is_mixed = format is not None and checkpoint.is_packed
    return open_checkpoint(checkpoint.path, keep_fp8=True) if is_mixed else checkpoint


def _plan(checkpoint: Checkpoint, request: Request, layout: Layout, is_for_servers: bool) -> Quantization:
    names = ModelMap(checkpoint.skeleton_or_guess())
    _check_source(checkpoint, names)
    entries = source_entries(checkpoint, names)
    entries = with_dense_tables(checkpoint, entries, names) if is_for_servers else entries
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
    if not streams and checkpoint.is_packed:
        raise ValueError(f"calibration needs the original weights, and {checkpoint.path} is already packed")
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


def from_text(calibration: Calibration | None, encoding: str | None) -> Calibration | None:
    """Turns a file's name, or "self", into the function that gives its batches."""
    if isinstance(calibration, (str, os.PathLike)):
        return partial(calibration_batches, os.fspath(calibration), encoding=encoding)
    if encoding is not None:
        raise ValueError("encoding is that of a calibration file; give the file's name too, or leave it out")
    return calibration


def as_if_calibrated(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """The forms that calibration will give, for checking a request before the slow part."""
    return {
        name: replace(entry, form=entry.form._replace(static_input=takes_static_scale(entry.form.activations)))
        for name, entry in entries.items()
    }


def convert_in_memory(
    checkpoint: Checkpoint, work: Quantization, calibration: Any, bits_per_weight: float | None, device: Any
) -> None:
    """Runs the jobs of `work` on the loaded model, and puts its packed weights in the place of the planned entries."""
    model = load_model(replace(checkpoint, notes=[]), None, device)
    if callable(calibration):
        calibration = calibration(model, load_tokenizer(checkpoint.folder or checkpoint.path, model.config))
    weights, taken = ModelMap(model).weights, set(work.jobs.values())
    jobs = [job for job in work.plan.jobs if job in taken]
    for job in jobs:
        job.weight = weights[job.name]  # It was the skeleton's.
    calibration = list(calibration) if isinstance(calibration, Iterator) else calibration  # It may be read twice.
    needs_data = not work.kv_cache or any(uses_data(job.method, job.activations) for job in jobs)
    report = carry_out(model, Plan(jobs, {}), calibration if needs_data else None, bits_per_weight)
    if work.kv_cache:
        work.cache_scales = cache_scales(model, calibration)
    if name := min(report.skipped, default=None):
        raise ValueError(f"cannot quantize {name}, since {report.skipped[name]}; exclude it to leave it dense")
    checkpoint.notes += [f"{name}: {note}" for name, note in report.notes.items()]
    _take_weights(model, work)


def _take_weights(model: nn.Module, work: Quantization) -> None:
    """The source's names are kept, so each is looked up in the converted model."""
    packed = ModelMap(model)
    places = {name: place for name in work.jobs if (place := work.names.place(name))}
    stored = packed.stored_tensors() if any(place.converter for place in places.values()) else ()
    reverted = {(p.name, p.pattern): tensor for name, tensor in stored if (p := packed.place(name))}
    for name, place in places.items():
        q = reverted[place.name, place.pattern] if place.converter else packed.tensors[place.name].detach()
        q = q if place.slab is None else place.slab.of(q)
        work.entries[name] = Entry.of(q)
        if isinstance(q, BlockScaledTensor):
            meter = ErrorMeter(q.numel())
            meter.add(work.sources[name].read().to(q.device), q)
            work.errors[name] = meter.error
