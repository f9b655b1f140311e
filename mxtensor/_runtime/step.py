"""A decoder layer that runs its decoding steps as a compiled program.

Python between two layers runs from cold caches, several times slower than usual. So whatever can be is checked once
for each run of steps, and a step itself looks only for a sign that its run has ended.
"""

from __future__ import annotations

import inspect
import warnings
import weakref
from functools import cache
from typing import Any

from torch import Tensor, nn

from mxtensor._compat import hooks_of, parameters_of, pre_hooks_of
from mxtensor._extras import require
from mxtensor._ops.library import check_not_freed
from mxtensor._runtime import base
from mxtensor._runtime.arguments import CONSTANT_TYPES, Form, arguments_of
from mxtensor._runtime.attention import cache_argument
from mxtensor._runtime.base import Fusion, Unfused
from mxtensor._runtime.operands import plain
from mxtensor._runtime.programs import Input, Program, program_for
from mxtensor._runtime.region import Region, weights_of
from mxtensor._runtime.room import Room

TRACEABLE_CODE = ("transformers.", "torch.nn.")  # An adapter's class, say, has switches that a trace would freeze.


class Edits:
    """Counts the parameters, buffers and children that watched modules have been given."""

    def __init__(self) -> None:
        self.count = 0
        self.watched: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        nn.modules.module.register_module_parameter_registration_hook(self._note)
        nn.modules.module.register_module_buffer_registration_hook(self._note)
        nn.modules.module.register_module_module_registration_hook(self._note)

    def _note(self, module: nn.Module, *unused: object) -> None:
        self.count += id(module) in self.watched


_edits = cache(Edits)


@cache
def _cache_types() -> tuple[Any, tuple[Any, ...]]:
    caches = require("transformers.cache_utils", "transformers")
    return caches.DynamicCache, (caches.DynamicLayer, caches.DynamicSlidingWindowLayer)


class Run:
    """A layer's consecutive steps on one cache. A prompt or an edit ends it."""

    def __init__(self, layer: nn.Module, held: Any, hidden: Tensor) -> None:
        if not base.is_left_alone(layer):
            raise Unfused
        _edits().watched.update((id(module), module) for module in layer.modules())
        self.edits = _edits().count
        self.weights = weights_of(layer)
        check_not_freed(*self.weights)
        self.hooks = [table for module in layer.modules() for table in (hooks_of(module), pre_hooks_of(module))]
        self.hidden = hidden.shape, hidden.dtype
        self.room = self.room_for(held)
        self.form: Form | None = None
        self.program: Program | None = None

    def room_for(self, held: Any) -> Room:
        (batch, *_), dtype = self.hidden
        if not held.is_initialized or getattr(held, "record_past", False):  # Such a window keeps more than it shows.
            raise Unfused
        keys, values = plain(held.keys), plain(held.values)
        if keys.dim() != 4 or len(keys) != batch or keys.shape[:3] != values.shape[:3] or not keys.is_cpu:
            raise Unfused
        if not keys.dtype == values.dtype == dtype or (held.is_sliding and keys.shape[2] >= held.sliding_window):
            raise Unfused
        return Room(held)


class Step(Fusion):
    description = "compiled step"
    checks_itself = True

    def __init__(self, layer: nn.Module, index: int, argument: str) -> None:
        self.index = index
        self.cache_argument = argument
        self.positional = list(inspect.signature(type(layer).forward).parameters)[1:]
        self.edits = _edits()
        self.runs: weakref.WeakKeyDictionary[Any, Run] = weakref.WeakKeyDictionary()
        self.programs: dict[str, Program | None] = {}

    @classmethod
    def recognize(cls, module: nn.Module) -> Step | None:
        indices = {vars(each).get("layer_idx") for each in module.modules()} - {None}
        argument = cache_argument(module)
        if len(indices) != 1 or argument is None:
            return None
        return cls(module, indices.pop(), argument)  # type: ignore[arg-type]

    def __call__(self, module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) != 1:
            kwargs.update(zip(self.positional, args, strict=False))
        hidden = plain(args[0] if len(args) == 1 else kwargs.pop(self.positional[0], None))
        held = self._held(kwargs.pop(self.cache_argument, None))
        run = self._run(module, held, hidden)
        arguments = arguments_of(kwargs, run.hidden[0][0], run.room.length + 1)
        if arguments.form is not run.form:
            run.program = self._program(module, run, arguments.form)
            run.form = arguments.form
        if run.program is None:
            raise Unfused
        (out,) = run.program([*run.weights, hidden.contiguous(), *arguments.tensors, *run.room.open()])
        run.room.close(held)
        return out

    def _held(self, cache: Any) -> Any:
        """This layer's part of the cache."""
        cache_type, layer_types = _cache_types()
        if type(cache) is not cache_type or cache.offloading or len(cache.layers) <= self.index:
            raise Unfused
        if type(cache.layers[self.index]) not in layer_types:
            raise Unfused
        return cache.layers[self.index]

    def _run(self, layer: nn.Module, held: Any, hidden: Tensor) -> Run:
        run = self.runs.get(held)
        if run is None or run.edits != self.edits.count or run.hidden != (hidden.shape, hidden.dtype):
            self.runs.pop(held, None)
            if hidden.dim() != 3 or hidden.shape[1] != 1 or not hidden.is_cpu or not hidden.numel():
                raise Unfused
            run = self.runs[held] = Run(layer, held, hidden)
        if (layer.training or any(run.hooks)) and not base.is_left_alone(layer):
            raise Unfused
        if not run.room.continues(held):
            before, run.room = run.room, run.room_for(held)
            if [each.shape[2:] for each in before.buffers] != [each.shape[2:] for each in run.room.buffers]:
                run.form = None
        return run

    def _program(self, layer: nn.Module, run: Run, form: Form) -> Program | None:
        shape, dtype = run.hidden
        inputs = [Input(("batch", *shape[1:]), dtype), *form.inputs]
        inputs += [Input(("length", "batch", *buffer.shape[2:]), dtype) for buffer in run.room.buffers]
        geometry = [(weight.shape, weight.stride(), weight.dtype) for weight in run.weights]
        key = repr((form.values, inputs, geometry, _settings(layer)))
        if key not in self.programs:
            name = type(layer).__name__
            try:
                _check_traceable(layer)
                region = Region(
                    layer, self.index, self.cache_argument, {self.positional[0]: Tensor, **dict(form.values)}
                )
                self.programs[key] = program_for(region, run.weights, inputs, name)
            except Exception as error:  # A model's own code can fail a trace in any way.
                self.programs[key] = None
                cause = str(error).strip().partition("\n")[0][:300] or type(error).__name__
                warnings.warn(f"{name} decodes uncompiled: {cause}", RuntimeWarning, stacklevel=1)
        return self.programs[key]


def _settings(layer: nn.Module) -> list[Any]:
    """What may change between two generations, and be frozen into a trace."""
    settings: list[Any] = []
    for module in layer.modules():
        attributes = vars(module)
        if module is not layer and (attachment := attributes.get(base.ATTACHMENT)) is not None:
            settings.append(attachment.fusion(module))
        settings += type(module).forward, [value for value in attributes.values() if type(value) in CONSTANT_TYPES]
        settings += [getattr(weight, "_spec", None) for weight in parameters_of(module).values()]
        if (config := attributes.get("config")) is not None:
            settings += config._attn_implementation, config._experts_implementation
    return settings


def _check_traceable(layer: nn.Module) -> None:
    for module in layer.modules():
        if not type(module).__module__.startswith(TRACEABLE_CODE):
            raise ValueError(f"it holds a {type(module).__name__}, which is neither torch's nor transformers'")
