from contextlib import contextmanager
from functools import partial

from mxtensor._backends.cpu import core
from tests.support.backends import Backend


@contextmanager
def using(instruction_set):
    """Has the core run the kernels of one instruction set, instead of the best."""
    loaded = core.loaded()
    loaded.library.mx_use_instruction_set(loaded.instruction_sets.index(instruction_set))
    try:
        yield
    finally:
        loaded.library.mx_use_instruction_set(0)


BACKENDS = [Backend("reference", ("reference",))]
if not isinstance(CORE := core.load(), str):  # The GPU's tests need no core. test_cli.py fails without one.
    BACKENDS += [Backend(name, ("cpu",), setup=partial(using, name)) for name in CORE.instruction_sets]
