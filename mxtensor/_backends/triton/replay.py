"""Runs a launcher once without launching, and from then on only allocates and launches as it did.

A launcher's Python and Triton's own binder take far longer than the launch. All that they work out follows from the
shapes, strides, dtypes and alignment of the tensors, so later calls need only new addresses.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate
from operator import itemgetter, or_
from typing import Any

import torch
from torch import Tensor

from mxtensor import _compat
from mxtensor._backends.interface import Product, Repeat
from mxtensor._backends.selection import cached_choice
from mxtensor._backends.triton.launch import Launch, is_live, recording
from mxtensor._layouts import Packed, round_up

ALIGNMENT = 16  # What Triton's binaries assume of the addresses that they were compiled for.
SCRATCH_ALIGNMENT = 512
MOST_REPLAYS = 4096
ALLOCATIONS = (torch.ops.aten.empty, torch.ops.aten.new_empty, torch.ops.aten.empty_like)

Picker = Callable[[list[Any]], Any]


class NotReplayable(Exception):
    """The launcher does more than allocate and launch."""


class _Allocations(_compat.EagerDispatchMode):
    """Keeps every new tensor, by its address, and stops at any operator that would compute."""

    def __init__(self) -> None:
        super().__init__()
        self.made: dict[int, Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        allocates = func.overloadpacket in ALLOCATIONS
        if not allocates and not func.is_view:
            raise NotReplayable
        result = func(*args, **(kwargs or {}))
        if allocates and result.numel():
            self.made[result.data_ptr()] = result
        return result


class _Values:
    """Lays out one list for a call: addresses, the stream, constants, and last the tuples that hold addresses."""

    def __init__(self, addresses: list[int]) -> None:
        self.places = {address: place for place, address in enumerate(addresses) if address}
        self.stream = len(addresses)
        self.constants: list[Any] = []
        self.tuples: list[Picker] = []

    def place_of(self, value: Any) -> int:
        if isinstance(value, Tensor) and value.numel():
            if value.data_ptr() not in self.places:  # It is a copy, or it starts inside another tensor.
                raise NotReplayable
            return self.places[value.data_ptr()]
        if isinstance(value, tuple) and any(isinstance(item, Tensor) for item in value):
            self.tuples.insert(0, itemgetter(*map(self.place_of, value)))
            return -len(self.tuples)
        self.constants.append(0 if isinstance(value, Tensor) else value)
        return self.stream + len(self.constants)

    def step(self, launch: Launch) -> tuple[Callable[..., None], Picker]:
        """Triton's launcher for the binary, and what picks its arguments, as `JITFunction.run` passes them."""
        parameters = [self.place_of(value) for value in launch.values()]
        binary = launch.compiled()
        start = binary.run  # This loads it.
        grid = map(self.place_of, (launch.programs, 1, 1))
        handles = map(self.place_of, (binary.function, binary.packed_metadata, None, None, None))
        self.constants.append(binary)  # It must stay loaded.
        places = [*grid, self.stream, *handles, *parameters]
        return start, itemgetter(*places)


class Replay:
    """A launcher's allocations and launches. Its temporary tensors become parts of one."""

    def __init__(
        self, inputs: Sequence[Tensor | None], result: Any, made: dict[int, Tensor], launches: list[Launch]
    ) -> None:
        self.is_single = isinstance(result, Tensor)
        results = [result] if self.is_single else list(result)
        for each in filter(Tensor.numel, results):
            room = made.pop(each.data_ptr(), None)
            if room is None or room.nbytes != each.nbytes:
                raise NotReplayable
        self.device = results[0].device
        self.index = self.device.index or 0
        self.allocators = [self._allocator(tuple(each.shape), each.stride(), each.dtype) for each in results]
        sizes = (round_up(each.nbytes, SCRATCH_ALIGNMENT) for each in made.values())
        *self.scratch_offsets, scratch_bytes = accumulate(sizes, initial=0)
        self.allocate_scratch = self._allocator((scratch_bytes,), (1,), torch.uint8)
        addresses = _addresses([*inputs, *results, *made.values()])
        values = _Values(addresses)
        with torch.cuda.device(self.device):
            self.steps = [values.step(launch) for launch in launches]
        self.constants = values.constants
        self.tuples = values.tuples
        # Of two inputs with one address, there is no telling which a launch was given.
        pairs = ((place, values.places[address]) for place, address in enumerate(addresses) if address)
        self.twins = [(first, second) for first, second in pairs if first != second]

    def _allocator(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Callable[[], Tensor]:
        return partial(torch.empty_strided, shape, strides, dtype=dtype, device=self.device)

    def __call__(self, inputs: Sequence[Tensor | None]) -> Any:
        """The launcher's result; or None, with nothing done, where the addresses need other binaries."""
        if _compat.current_device() != self.index:
            with torch.cuda.device(self.device):
                return self(inputs)
        values: list[Any] = _addresses(inputs)
        if reduce(or_, values) % ALIGNMENT or (self.twins and any(values[i] != values[j] for i, j in self.twins)):
            return None
        results = [allocate() for allocate in self.allocators]
        values += map(Tensor.data_ptr, results)
        if self.scratch_offsets:
            scratch = self.allocate_scratch()
            values += map(scratch.data_ptr().__add__, self.scratch_offsets)
        values.append(_compat.current_stream(self.index))
        values += self.constants
        values += [pick(values) for pick in self.tuples]
        for start, pick in self.steps:
            start(*pick(values))
        return results[0] if self.is_single else tuple(results)


def _addresses(tensors: Sequence[Tensor | None]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def record(launcher: Callable[[], Any], inputs: Sequence[Tensor | None]) -> Replay | None:
    """`launcher` returns a tensor or a tuple of them. `inputs` are all the tensors that it reads."""
    if not is_live() or reduce(or_, _addresses(inputs)) % ALIGNMENT:
        return None
    try:
        with recording() as launches, _Allocations() as allocations:
            result = launcher()
        return Replay(inputs, result, allocations.made, launches)
    except NotReplayable:
        return None


def _describe(values: tuple[Any, ...], tensors: list[Tensor]) -> tuple[Any, ...]:
    """A key for arguments, without their addresses. Their tensors are added to `tensors`."""
    key = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
            value = value.shape, value.stride(), value.dtype, value.device
        elif isinstance(value, tuple):
            value = _describe(value, tensors)
        key.append(value)
    return tuple(key)


@cached_choice
def _replays() -> dict[object, Replay | bool]:
    """True for arguments that have been seen once, and False for those that cannot be replayed."""
    return {}


def call(launcher: Callable[..., Any], *arguments: Any) -> Any:
    """`launcher(*arguments)`, replayed from the second such call on. Sizes that never recur cost no recording."""
    if not is_live():
        return launcher(*arguments)
    tensors: list[Tensor] = []
    key = launcher, _describe(arguments, tensors)
    replays = _replays()
    replay = replays.get(key)
    if replay is None:
        if len(replays) >= MOST_REPLAYS:
            replays.clear()
        replays[key] = True
    elif replay is True:
        replay = replays[key] = record(partial(launcher, *arguments), tensors) or False
    result = replay(tensors) if isinstance(replay, Replay) else None
    return launcher(*arguments) if result is None else result


def _with_operands(p: Product, operands: Sequence[Any]) -> Product:
    a, data, scale, global_scale, bias, offsets, a_global = operands
    b = p.b._replace(data=data, scale=scale, global_scale=global_scale)
    return p._replace(a=a, b=b, epilogue=p.epilogue._replace(bias=bias), offsets=offsets, a_global=a_global)


def prepare(product: Callable[[Product], Tensor], p: Product) -> Repeat | None:
    """`Kernel.prepare` for a product's launcher."""
    if isinstance(p.a, Packed):
        return None
    problem = p.problem()
    strides = p.a.stride()
    shape = (*p.a.shape[:-1], problem.columns)
    bare = _with_operands(p, [None] * 7)  # A plan must keep no tensor alive.

    def launcher(a: Any, *others: Tensor | None) -> Tensor:
        return product(_with_operands(bare, (a.reshape(problem.rows, problem.depth), *others))).view(shape)

    inputs = (p.a, *p.b[:3], p.epilogue.bias, p.offsets, p.a_global)
    replay = record(partial(launcher, *inputs), inputs)
    if replay is None:
        return None

    def repeat(*operands: Any) -> Tensor:
        result = replay(operands) if operands[0].stride() == strides else None
        return launcher(*operands) if result is None else result

    return repeat
