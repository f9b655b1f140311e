"""Calibrates a checkpoint with one of its blocks in memory at a time, and gives its entries the results."""

import hashlib
import os
import sys
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import mxtensor
from mxtensor import _compat
from mxtensor._checkpoint.entries import Entry
from mxtensor._checkpoint.files.folders import Location
from mxtensor._checkpoint.files.staging import Stage, staged
from mxtensor._checkpoint.files.target import Target
from mxtensor._checkpoint.files.tokenizer import load_tokenizer
from mxtensor._checkpoint.journal import Journal, entry_makers
from mxtensor._checkpoint.needs import Estimate, Tokens
from mxtensor._checkpoint.paging import PagedModel
from mxtensor._checkpoint.source import Checkpoint
from mxtensor._checkpoint.streaming import Quantization
from mxtensor._formats import MXFP8, Format, takes_static_scale
from mxtensor._model.places import NUMBER
from mxtensor._model.weights import find_weights
from mxtensor._quantization.calibration.block import Steps
from mxtensor._quantization.calibration.budget import promote
from mxtensor._quantization.calibration.calibrate import check_data_is_used, fix_input_scales, run_blocks
from mxtensor._quantization.calibration.kv_cache import CacheObserver
from mxtensor._quantization.calibration.running import Call, calls_of, evaluating
from mxtensor._quantization.calibration.shelf import serialized
from mxtensor._quantization.calibration.structure import likely_blocks
from mxtensor._quantization.calibration.text import SELF, calibration_batches
from mxtensor._quantization.plan import Job
from mxtensor._quantization.report import format_bytes, model_bytes
from mxtensor._tensor import with_activations

Calibration = Iterable[Any] | Location | Callable[[Any, Any], Iterable[Any]]
WRITES_ITS_TEXT = "it writes its own calibration text"
HAS_A_BUDGET = "a size budget compares all of its layers"


@dataclass(frozen=True)
class Text:
    """Windows of a file, or of what the model writes."""

    source: str
    windows: int = 32
    length: int = 512
    seed: int = 0
    encoding: str | None = None

    def __call__(self, model: Any, tokenizer: Any) -> list[Tensor]:
        return calibration_batches(model=model, tokenizer=tokenizer, **vars(self))


def from_text(calibration: Calibration | None, encoding: str | None) -> Calibration | None:
    """Turns a file's name, or "self", into the function that gives its batches."""
    if isinstance(calibration, (str, os.PathLike)):
        return Text(os.fspath(calibration), encoding=encoding)
    if encoding is not None:
        raise ValueError("encoding is that of a calibration file; give the file's name too, or leave it out")
    return calibration


def as_if_calibrated(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """The forms that calibration will give, for checking a request before the slow part."""
    return {
        name: replace(entry, form=entry.form._replace(static_input=takes_static_scale(entry.form.activations)))
        for name, entry in entries.items()
    }


def as_if_promoted(entries: Mapping[str, Entry], rounded: Collection[str]) -> dict[str, Entry]:
    """A mix of formats such as a size budget gives, for the same purpose. Here the last block takes MXFP8."""
    blocks = {name: int(number[0]) for name in rounded if (number := NUMBER.search(name))}
    last = max(blocks.values(), default=None)

    def promoted(entry: Entry) -> Entry:
        if entry.form.format is None or entry.form.format.element.bits == 8:
            return entry
        activations = entry.form.activations and MXFP8
        return replace(entry, form=entry.form._replace(format=MXFP8, activations=activations, static_input=False))

    return {**entries, **{name: promoted(entries[name]) for name, block in blocks.items() if block == last}}


@dataclass
class Calibrating:
    """What `quantize_checkpoint` does for calibration data or a size budget. Its notes go to the checkpoint's."""

    checkpoint: Checkpoint
    work: Quantization
    data: Any
    bits_per_weight: float | None
    device: Any
    speaks: bool  # Whether it says at once, on standard error, what it needs.
    steps: Steps

    def __post_init__(self) -> None:
        self._jobs = self._chosen_jobs()
        if not self.work.kv_cache:
            check_data_is_used(self._jobs, self.bits_per_weight, self.steps)
        self._blocks = likely_blocks(self.work.names.model, self._jobs)

    def _chosen_jobs(self) -> list[Job]:
        """Those that round, and those whose values stay and that lack only a static input scale."""
        work = self.work
        planned = {use.name: job for job in work.plan.jobs for use in job.weight.uses}
        self._job_of: dict[str, Job] = {}
        chosen: set[Job] = set()
        for made, entries in entry_makers(work).items():
            if (job := planned.get(made[0])) is None:
                continue
            rounds = any(name in work.jobs for name in entries)
            if rounds and not self.steps.transforms and all(map(work.is_exact, entries)):
                rounds = False
                job.asked_method = "rtn"
            if rounds or any(_lacks_its_scale(work.entries[name], job) for name in entries):
                self._job_of |= dict.fromkeys(entries, job)
                for each in (planned[name] for name in made if name in planned):
                    chosen.add(each)
                    if not rounds and not self.steps.transforms:
                        each.keeps_values = True
                        each.asked_method = "rtn"
        return [job for job in work.plan.jobs if job in chosen]

    def state_needs(self, result_bytes: int, dry_run: bool) -> None:
        """Reads no weight. A dry run also leaves alone batches that can be had only once."""
        is_given = self.data is not None and not callable(self.data)
        if is_given and (isinstance(self.data, Collection) or not dry_run):
            self.data = calls_of(self.data, "cpu")
            sizes = list(map(_tokens_in, self.data))
            tokens = Tokens(sum(sizes), max(sizes))
        else:
            text = self.data if isinstance(self.data, Text) else Text("")
            tokens = Tokens(0, 0) if self.data is None else Tokens(text.windows * text.length, text.length)
        reasons = [WRITES_ITS_TEXT] * (isinstance(self.data, Text) and self.data.source == SELF)
        reasons += [HAS_A_BUDGET] * (self.bits_per_weight is not None)
        estimate = Estimate(self.work.names.model, self._blocks, self._jobs, tokens)
        is_cpu = str(self.device or "cpu").startswith("cpu")
        needs = estimate.needs(result_bytes, "cpu" if is_cpu else "cuda", bool(reasons) or not self._blocks)
        if dry_run:
            self.checkpoint.notes.append(needs.note())
        else:
            self._say(needs.note())
        for reason in reasons:
            self._announce_whole(reason)
        if dry_run and not reasons:
            self.checkpoint.notes.append(
                "a dry run does not try whether the model's blocks can run one at a time; if they cannot, "
                f"all {format_bytes(needs.whole_model)} of it are loaded"
            )

    def _say(self, text: str) -> None:
        if self.speaks:
            print(text, file=sys.stderr, flush=True)

    def _announce_whole(self, reason: str) -> None:
        note = f"the whole model is loaded ({format_bytes(model_bytes(self.work.names.model))}), since {reason}"
        if note not in self.checkpoint.notes:
            self.checkpoint.notes.append(note)
            self._say(note)

    @contextmanager
    def results(self, target: Target) -> Iterator[Stage]:
        """Calibrates. The work's new entries are read from the stage, and so last only while that is open."""
        with ExitStack() as stack:
            with self._paged_model() as paged:
                batches = self._batches(paged)
                stage = stack.enter_context(staged(target, self._fingerprint(batches, paged.device)))
                found = self._calibrate(stage, paged, batches)
                del paged
            if batches:
                fix_input_scales(self._jobs)
            self._take(found)
            yield stage

    @contextmanager
    def _paged_model(self) -> Iterator[PagedModel]:
        """Meanwhile the jobs have its weights in place of the skeleton's."""
        names = {module: name for name, module in self.work.names.model.named_modules()}
        rounded = {use.name for job in self._jobs for use in job.weight.uses}
        paged = PagedModel(self.checkpoint, [names[block] for block in self._blocks], rounded, self.device)
        weights = {use.name: weight for weight in find_weights(paged.model) for use in weight.uses}
        with ExitStack() as stack:
            for job in self._jobs:
                stack.callback(setattr, job, "weight", job.weight)
                job.weight = weights[job.name]
            yield paged

    def _batches(self, paged: PagedModel) -> list[Call]:
        if not callable(self.data):
            return _compat.tree_map_only(Tensor, lambda tensor: tensor.to(paged.device), self.data or [])
        checkpoint = self.checkpoint
        reason = WRITES_ITS_TEXT if isinstance(self.data, Text) else "the function that gives the batches runs it"
        with checkpoint.watch.unchanged(), paged.whole_once_run(lambda: self._announce_whole(reason)):
            tokenizer = load_tokenizer(checkpoint.folder or checkpoint.path, paged.model.config)
            return calls_of(self.data(paged.model, tokenizer), paged.device)

    def _calibrate(self, stage: Stage, paged: PagedModel, batches: Sequence[Call]) -> dict[str, Entry]:
        cache = CacheObserver(paged.model) if self.work.kv_cache else None
        steps = self.steps._replace(watchers=[cache]) if cache else self.steps
        journal = Journal(stage, paged, self.work, self._jobs, steps.watchers, self._announce_whole)
        with journal.holds, evaluating(paged.model):
            if self.bits_per_weight is not None:
                self._spend_budget(self.bits_per_weight, journal, paged, batches)
            if not journal.resume_if_finished():
                journal.finish(run_blocks(paged.model, self._jobs, batches, steps, journal).notes)
        if cache:
            self.work.cache_scales = cache.scales()
        self.checkpoint.notes += [f"{name}: {note}" for name, note in journal.notes.items()]
        return journal.entries()

    def _spend_budget(self, bits: float, journal: Journal, paged: PagedModel, batches: Sequence[Call]) -> None:
        jobs = [job for job in self._jobs if not job.keeps_values]
        if (recipes := journal.recall("budget")) is None:
            with paged.holding_all():
                promote(paged.model, jobs, bits, batches)
            journal.remember("budget", [(job.format.name, job.activations and job.activations.name) for job in jobs])
            return
        for job, (format, activations) in zip(jobs, recipes, strict=True):
            job.format = Format.named(format)
            job.activations = activations and Format.named(activations)

    def _take(self, found: Mapping[str, Entry]) -> None:
        entries = self.work.entries
        entries |= found
        for name, job in self._job_of.items():
            if entries[name].form.format:
                entries[name] = _with_recipe(entries[name], job)
        self.checkpoint.notes += [f"{job.name}: {'; '.join(job.notes)}" for job in self._jobs if job.notes]

    def _fingerprint(self, batches: Sequence[Call], device: torch.device) -> str:
        """Changes with anything that could change a block's results. The layout and the shards' size cannot."""
        source = self.checkpoint
        files = [(path.name, source.watch.stamps[path]) for path in source.files]
        jobs = [(job.name, job.format.name, job.activations, job.method, job.keeps_values) for job in self._jobs]
        steps = [transform.__qualname__ for transform in self.steps.transforms], self.work.kv_cache
        versions = mxtensor.__version__, torch.__version__, device.type
        work = list(self.work.sources), jobs, steps, self.bits_per_weight
        data = _compat.tree_map_only(object, _identity, batches)
        facts = versions, source.path.resolve(), files, source.config, work, data
        return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _lacks_its_scale(entry: Entry, job: Job) -> bool:
    form = entry.form
    is_kept = (form.format, form.activations) == (job.format, job.activations)
    return is_kept and takes_static_scale(form.activations) and not form.static_input


def _with_recipe(entry: Entry, job: Job) -> Entry:
    form = entry.form._replace(activations=job.activations, static_input=job.input_scale is not None)
    read: Any = entry.read
    return Entry(form, lambda: with_activations(read(), job.activations, job.input_scale), entry.stored)


def _tokens_in(batch: Call) -> int:
    """Or the rows of its first tensor."""
    if (mask := batch.token_mask()) is not None:
        return mask.numel()
    return next((leaf.shape[:-1].numel() for leaf in _compat.tree_leaves(batch) if isinstance(leaf, Tensor)), 0)


def _identity(leaf: object) -> object:
    """The same in two runs only for the same value. An object that could hide a difference is never the same."""
    if isinstance(leaf, Tensor):
        return hashlib.sha256(serialized(leaf.to("cpu", copy=True))).hexdigest()
    return leaf if isinstance(leaf, int | float | str | None) else uuid.uuid4()
