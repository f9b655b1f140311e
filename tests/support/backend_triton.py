from contextlib import contextmanager

import torch

from mxtensor._backends.triton.support import triton_version
from tests.support import interpreter
from tests.support.backends import Backend
from tests.support.gpu import no_fallback


@contextmanager
def interpreting():
    interpreter.speed_up()
    interpreter.complete_dot_scaled()
    yield


if triton_version() is None:
    BACKENDS = []
elif torch.cuda.is_available():
    BACKENDS = [Backend("triton-cuda", ("triton",), "cuda", no_fallback)]
else:
    BACKENDS = [Backend("triton", ("triton",), setup=interpreting, interpreted=True)]
