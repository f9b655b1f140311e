from functools import partial

import torch

from tests.support import promised
from tests.support.backends import Backend
from tests.support.gpu import no_fallback
from tests.support.native_host import on_host
from tests.support.vendor_stand_in import standing_in

BACKENDS = [
    Backend("native-host", ("native",), setup=partial(on_host, "sm_89"), promised=promised.native, interpreted=True),
    Backend(
        "vendor-stand-in", ("vendor",), setup=partial(standing_in, "sm_100"), promised=promised.vendor, interpreted=True
    ),
]
if torch.cuda.is_available():
    BACKENDS += [
        Backend(f"{name}-cuda", (name,), "cuda", no_fallback, getattr(promised, name)) for name in ("native", "vendor")
    ]
