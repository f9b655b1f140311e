"""Compiles a region with AOTInductor, for any batch size and length, and keeps the result on disk."""

from __future__ import annotations

import hashlib
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxtensor import _compat
from mxtensor._backends.native.programs import cache_root
from mxtensor._progress import progress
from mxtensor._runtime.region import Region

CACHE_VERSION = 1
EXAMPLE_SIZES = {"batch": 2, "length": 5}  # A size of 1 would be taken for a constant.
OPTIONS = {
    "emulate_precision_casts": True,  # Round where the uncompiled model does.
    "cpp.threads": 1,  # What is left to generate is too small to share.
    # Plain loops, which the C++ compiler vectorizes. Inductor's own vectors, and its probes for them, double the time.
    "cpp.simdlen": 1,
    "cpp.vec_isa_ok": True,
    "aot_inductor.precompile_headers": False,  # That pays only from the third compilation on.
}

Program = Callable[[list[Tensor]], list[Tensor]]
_loaded: dict[str, Program] = {}


class Input(NamedTuple):
    """A contiguous tensor that changes from step to step."""

    shape: tuple[int | str, ...]  # "batch" and "length" vary.
    dtype: torch.dtype

    def example(self) -> Tensor:
        shape = [EXAMPLE_SIZES[size] if isinstance(size, str) else size for size in self.shape]
        return torch.ones(shape, dtype=self.dtype, device="cpu")


def program_for(region: Region, weights: list[Tensor], inputs: Sequence[Input], label: str) -> Program:
    examples = weights + [each.example() for each in inputs]
    key = _key(region, examples, inputs)
    if key not in _loaded:
        path = cache_root() / f"steps-v{CACHE_VERSION}" / f"{key}.pt2"
        if (program := _load(path)) is None:
            shapes = [()] * len(weights) + [each.shape for each in inputs]
            program = _compile(region, examples, shapes, path, label)
        _loaded[key] = program
    return _loaded[key]


def _key(region: Region, examples: list[Tensor], inputs: Sequence[Input]) -> str:
    """All that the binary depends on. A plain trace shows every operator and constant, far sooner than an export."""
    graph = _compat.traced_graph(region, examples)
    constants = [constant.tolist() for constant in graph.state_dict().values()]
    geometry = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in examples]
    processor = sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)
    facts = graph.code, constants, geometry, inputs, OPTIONS, torch.__version__, torch.version.git_version, processor
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _load(path: Path) -> Program | None:
    try:
        return _compat.load_package(str(path)) if path.exists() else None
    except RuntimeError:  # A damaged file is compiled again.
        return None


def _compile(region: Region, examples: list[Tensor], shapes: Sequence[Any], path: Path, label: str) -> Program:
    stages: Iterator[str] = iter(progress(["trace", "build", "store"], f"compiling {label}", "stage"))
    next(stages)
    sizes = {name: torch.export.Dim(name, min=1) for name in EXAMPLE_SIZES}
    dynamic = tuple({axis: sizes[size] for axis, size in enumerate(shape) if size in sizes} for shape in shapes)
    exported = torch.export.export(region, tuple(examples), dynamic_shapes=(dynamic,), strict=False)
    next(stages)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch's, about its own code.
        built = Path(folder, path.name)
        _compat.compile_package(exported, str(built), dict(OPTIONS))
        next(stages)
        _store(built, path)
        next(stages, None)
        return _compat.load_package(str(built))


def _store(built: Path, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
            partial.write(built.read_bytes())
        Path(partial.name).replace(path)
    except OSError as error:
        warnings.warn(
            f"the compiled step could not be kept ({error}); set MXTENSOR_CACHE_DIR to a folder that can be written",
            RuntimeWarning,
            stacklevel=1,
        )
