from contextlib import contextmanager

import torch

from mxtensor._backends.triton import triton_version
from tests.support import interpreter
from tests.support.backends import Backend


@contextmanager
def interpreting():
    interpreter.speed_up()
    yield


if triton_version() is None:
    BACKENDS = []
elif torch.cuda.is_available():
    BACKENDS = [Backend("triton-cuda", ("triton",), "cuda")]
else:
    BACKENDS = [Backend("triton", ("triton",), setup=interpreting, interpreted=True)]
