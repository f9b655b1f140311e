from functools import partial

from mxtensor._backends.cpu import core
from tests.support.backends import Backend

BACKENDS = [
    Backend("reference", ("reference",)),
    *(Backend(name, ("cpu",), setup=partial(core.loaded().using, name)) for name in core.loaded().instruction_sets),
]
