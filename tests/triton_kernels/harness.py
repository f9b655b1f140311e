"""Runs a named Triton kernel as some card would: on that card if it is here, and otherwise in the interpreter."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from mxtensor._backends import reference
from mxtensor._backends.interface import describe_device
from mxtensor._backends.selection import forget_choices
from mxtensor._backends.triton import KERNELS, settings
from mxtensor._backends.triton.settings import obstacle
from mxtensor._backends.triton.support import triton_version
from tests.support import interpreter
from tests.support.backend_triton import interpreting
from tests.support.gpu import posing_as
from tests.support.numerics import reference_quantize, varied

BY_NAME = {kernel.name: kernel for kernel in KERNELS}
PRODUCTS = {
    "scaled": "triton.scaled_product",
    "panels": "triton.panel_product",
    "decoded": "triton.product",
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GUARD_BYTES, GUARD = 4096, 0xFF
ALLOCATIONS = torch.ops.aten.empty.memory_format, torch.ops.aten.new_empty.default, torch.ops.aten.empty_strided.default


@contextmanager
def forcing(setting):
    """Uses a product's `Tiling` or a `CastTile` instead of the tables, wherever it can run."""

    def objection(method, problem):
        return obstacle(method, problem, problem.device) or (None if method == setting.method else "another is forced")

    def forced_tiling(method, problem):
        return setting if method == setting.method else tiling(method, problem)

    tiling = settings.tiling
    if isinstance(setting, settings.Tiling):
        patches = {"objection": objection, "tiling": forced_tiling}
    else:
        patches = dict.fromkeys(["cast_tile", "dual_cast_tile"], lambda *arguments: setting)
    forget_choices()
    try:
        with mock.patch.multiple(settings, **patches):
            yield
    finally:
        forget_choices()


def candidates(problem):
    """The settings of every method that can run a product, with those that the table chooses first."""
    possible = [method for method in PRODUCTS if obstacle(method, problem, problem.device) is None]
    chosen = next(method for method in possible if method == "decoded" or settings.objection(method, problem) is None)
    others = [each for method in possible for each in settings.alternatives(method, problem)]
    return list(dict.fromkeys([*(settings.tiling(method, problem) for method in (chosen, *possible)), *others]))


@contextmanager
def on_card(arch=None, setting=None):
    """Without `arch`, any card will do. The interpreter also checks every address."""
    if triton_version() is None:
        pytest.skip("Triton is not installed")
    with ExitStack() as stack:
        if DEVICE == "cpu":
            stack.enter_context(interpreting())
            stack.enter_context(interpreter.checking_addresses())
            if arch is not None:
                stack.enter_context(posing_as(arch))
        elif arch not in (None, describe_device(torch.device("cuda", 0)).arch):
            pytest.skip(f"this card is not {arch}")
        if setting is not None:
            stack.enter_context(forcing(setting))
        yield


class Guarded(TorchDispatchMode):
    """Fills new tensors with NaN, and puts guard bytes around them that must survive."""

    def __init__(self):
        super().__init__()
        self.rooms = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func not in ALLOCATIONS or not result.numel():
            return result
        self.rooms.append(
            torch.full((result.nbytes + 2 * GUARD_BYTES,), GUARD, dtype=torch.uint8, device=result.device)
        )
        return self.rooms[-1][GUARD_BYTES:-GUARD_BYTES].view(result.dtype).view(result.shape)

    def check(self):
        for room in self.rooms:
            assert (room[:GUARD_BYTES] == GUARD).all() and (room[-GUARD_BYTES:] == GUARD).all()


def run(kernel, *arguments):
    arguments = tree_map_only(torch.Tensor, lambda tensor: tensor.to(DEVICE), arguments)
    with Guarded() as guards:
        result = BY_NAME[kernel].run(*arguments)
    guards.check()
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, result)


def packed(format, *shape, values=None):
    """NVFP4 gets a global scale for each row."""
    values = varied(*shape) if values is None else values
    return reference_quantize(values, format, global_scale="row" if format == "nvfp4" else None)._packed


def expected(p):
    """The reference's product, summed in float64."""
    return reference.product(p._replace(epilogue=p.epilogue._replace(out_dtype=torch.float64)))
