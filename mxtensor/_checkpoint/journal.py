"""Keeps a calibration's results beside the unfinished target, block by block, so that it can resume."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mxtensor._checkpoint.entries import Entry, Form
from mxtensor._checkpoint.files.containers import opener, read_weights, write_safetensors
from mxtensor._checkpoint.files.staging import Stage
from mxtensor._checkpoint.paging import PagedModel
from mxtensor._checkpoint.schemes.base import Stored
from mxtensor._checkpoint.schemes.native import Native
from mxtensor._checkpoint.streaming import ErrorMeter, Quantization
from mxtensor._model.naming import ModelMap
from mxtensor._quantization.calibration.block import Block, Watcher, Work
from mxtensor._quantization.calibration.chain import Chain
from mxtensor._quantization.calibration.shelf import Shelf, serialized
from mxtensor._quantization.calibration.store import Store
from mxtensor._quantization.calibration.structure import jobs_inside
from mxtensor._quantization.packing import Packer
from mxtensor._quantization.plan import Job
from mxtensor._tensor import BlockScaledTensor

ACTIVATION_BYTES = 1 << 30  # Any more wait in files, which the system caches while it has memory to spare.
LEARNED = ("asked_method", "largest_input", "rows_met", "notes")  # Of a job's fields.


class Journal(Store):
    """Each finished part is a file of tensors in the mxtensor layout, under the source's names, and one of facts.

    The record "progress" is written after them, and after the activations that enter the next block.
    """

    keeps_blocks = True

    def __init__(
        self,
        stage: Stage,
        paged: PagedModel,
        work: Quantization,
        jobs: Sequence[Job],
        watchers: Sequence[Watcher],
        announce_whole: Callable[[str], None],
    ) -> None:
        super().__init__(Shelf(stage.scratch(), ACTIVATION_BYTES))
        self.is_whole = False
        self.holds = ExitStack()  # Of the whole model, if it comes to that.
        self.notes: dict[str, str] = {}
        self._stage = stage
        self._paged = paged
        self._work = work
        self._waiting = {job.name: job for job in jobs}
        self._watchers = watchers
        self._announce_whole = announce_whole
        self._makers = entry_makers(work)
        self._parts = 0

    def holding(self, block: nn.Module) -> AbstractContextManager[None]:
        return self._paged.holding(block)

    def load_whole(self, reason: str) -> None:
        if not self.is_whole:
            self._announce_whole(reason)
            self.holds.enter_context(self._paged.holding_all())
            self.is_whole = True

    def recall(self, key: str) -> Any:
        path = self._stage.path(f"/calibration/{key}")
        return json.loads(path.read_bytes()) if path.exists() else None

    def remember(self, key: str, facts: Any) -> None:
        with self._stage.writing(f"/calibration/{key}") as draft:
            draft.write_text(json.dumps(facts))

    def keep(self, block: Block, chain: Chain | None) -> None:
        block.pack()
        self._write_part(block.jobs, {use.name: new for weight, new in block.changes for use in weight.uses})
        if chain is None or self.is_whole:  # Then later passes run this block again, and need its results.
            return
        for job in block.jobs:
            job.packed = None
        block.changes.clear()
        for batch in range(len(chain.batches)):
            with self._stage.writing(_state_name(chain.position, batch)) as draft:
                draft.write_bytes(serialized(chain.state(batch)))
        self._record(chain.position, block.work.notes)
        for batch in range(len(chain.batches)):
            self._stage.path(_state_name(chain.position - 1, batch)).unlink(missing_ok=True)

    def resume(self, chain: Chain, work: Work) -> None:
        if (progress := self.recall("progress")) is not None:
            self._restore(progress)
            work.notes |= self.notes
            chain.restore(progress["position"], partial(self._read_state, progress["position"]))

    def finish(self, notes: Mapping[str, str]) -> None:
        """Keeps the weights that lie in no finished block."""
        for block in self._paged.blocks:  # No pass may have gone through them.
            if jobs := jobs_inside(block, list(self._waiting.values())):
                with self.holding(block):
                    self._write_rest(jobs)
        self._write_rest(list(self._waiting.values()))
        self.notes = dict(notes)
        self._record(None, notes)

    def resume_if_finished(self) -> bool:
        progress = self.recall("progress")
        if is_finished := progress is not None and progress["position"] is None:
            self._restore(progress)
        return is_finished

    def entries(self) -> dict[str, Entry]:
        """All that was kept. Nothing is read yet."""
        found: dict[str, Entry] = {}
        opened = opener()
        for part in range(self._parts):
            path = self._stage.path(f"/calibration/tensors/{part}")
            contents = read_weights(path, opened)
            stored = Stored(path, dict(contents.entries), [contents.metadata], {}, torch.float32, False)
            found |= Native().read(stored)
            found |= stored.unclaimed
        return found

    def _write_rest(self, jobs: Sequence[Job]) -> None:
        packer = Packer.in_module(self._paged.model, jobs)
        for job in jobs:
            if job.packed is None and not job.keeps_values:
                job.packed = packer.whole(job.name)
        self._write_part(jobs, {})
        for job in jobs:
            job.packed = None

    def _write_part(self, jobs: Sequence[Job], changes: Mapping[str, Tensor]) -> None:
        packed = {use.name: job.packed for job in jobs if job.packed is not None for use in job.weight.uses}
        tensors: dict[str, Tensor] = {}
        errors: dict[str, float] = {}
        for name, dense, result in self._as_entries({**changes, **packed}):
            if not isinstance(result, BlockScaledTensor):
                tensors[name] = result.to(self._work.sources[name].form.dtype)
            elif self._work.entries[name].form.format is None:  # It stays dense, unlike others in its stack.
                tensors[name] = dense.to(self._work.sources[name].form.dtype)
            else:
                meter = ErrorMeter(result.numel())
                meter.add(dense, result)
                errors[name] = meter.error
                tensors[name] = result
        with self._stage.writing(f"/calibration/tensors/{self._parts}") as draft:
            _write_tensors(draft, tensors)
        learned = {job.name: [getattr(job, name) for name in LEARNED] for job in jobs}
        self.remember(f"facts/{self._parts}", {"jobs": learned, "errors": errors})
        self._take_part()

    def _as_entries(self, results: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each entry that the results bear on, with its values as the model has them, and as the results do."""
        names = self._work.names
        for made, entries in self._makers.items():
            if not results.keys().isdisjoint(made):
                dense = {name: self._tensor(name) for name in made}
                final = {name: results.get(name, tensor).detach() for name, tensor in dense.items()}
                yield from zip(entries, _views(names, dense, entries), _views(names, final, entries), strict=True)

    def _tensor(self, name: str) -> Tensor:
        path, _, attribute = name.rpartition(".")
        return getattr(self._paged.model.get_submodule(path), attribute).detach()

    def _take_part(self) -> None:
        facts = self.recall(f"facts/{self._parts}")
        for name, values in facts["jobs"].items():
            vars(self._waiting.pop(name)).update(zip(LEARNED, values, strict=True))
        self._work.errors |= facts["errors"]
        self._parts += 1

    def _record(self, position: int | None, notes: Mapping[str, str]) -> None:
        watched = [watcher.state() for watcher in self._watchers]
        self.remember("progress", {"position": position, "parts": self._parts, "notes": notes, "watched": watched})

    def _restore(self, progress: Mapping[str, Any]) -> None:
        while self._parts < progress["parts"]:
            self._take_part()
        self.notes = progress["notes"]
        for watcher, state in zip(self._watchers, progress["watched"], strict=True):
            watcher.restore(state)

    def _read_state(self, position: int, batch: int) -> dict[str, Any]:
        path = self._stage.path(_state_name(position, batch))
        return torch.load(path, self._paged.device, weights_only=True)


def entry_makers(work: Quantization) -> dict[tuple[str, ...], list[str]]:
    """The source's entries, by the names of the model's tensors that are made from them together."""
    makers: dict[tuple[str, ...], list[str]] = {}
    for name in work.sources:
        if (place := work.names.place(name)) is not None:
            others = place.converter.made_with(place.name) if place.converter else ()
            makers.setdefault((place.name, *others), []).append(name)
    return makers


def _views(names: ModelMap, tensors: dict[str, Tensor], entries: Sequence[str]) -> Iterator[Tensor]:
    """Entries, from the model's tensors that are made of them. The library may give them other names."""
    places: dict[str, Any] = {name: names.place(name) for name in entries}
    stored = names.host.as_stored(dict(tensors)) if any(place.converter for place in places.values()) else {}
    by_pattern = {place.pattern: tensor for name, tensor in stored.items() if (place := names.place(name))}
    for name, place in places.items():
        if place.converter:
            yield stored[name] if name in stored else by_pattern[place.pattern]
        else:
            yield place.slab.of(tensors[place.name]) if place.slab else tensors[place.name]


def _write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    layout = Native()
    forms = {name: Form.of(tensor) for name, tensor in tensors.items()}
    stored: dict[str, Form] = {}
    for name, form in forms.items():
        stored |= dict(layout.fields(name, form).values()) if form.format else {name: form}

    def encoded(name: str) -> Any:
        tensor: Any = tensors[name].cpu()
        return layout.encode(name, tensor) if forms[name].format else [(name, tensor)]

    write_safetensors(path, stored, layout.metadata(forms), (pair for name in tensors for pair in encoded(name)))


def _state_name(position: int, batch: int) -> str:
    return f"/calibration/activations/{position}/{batch}"
