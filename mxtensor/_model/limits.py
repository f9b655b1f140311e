"""Refuses a configuration whose model could not even be described in reasonable time and memory.

transformers builds lists and modules from a configuration's numbers before anything compares them with the weights.
"""

import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from torch.nn.modules import module as hooks

MAX_CONFIG_BYTES = 100_000_000  # A mixed export lists every expert's layers.
MAX_VALUES = 1_000_000
MAX_NESTING = 50
# The first pattern to match a setting's name gives its limit. The largest published models have 126 layers,
# 896 experts and 10,485,760 positions.
LIMITS = (
    (r"param|token|step|sample|example|flop", None),  # Mere records of training.
    (r"(hidden|intermediate|vocab|embedding|image|patch)_size|(_dim|embeddings|positions|channels|buckets)$", 10**9),
    (r"^(d_\w+|n_(embd|inner|ctx|vocab))$", 10**9),
    (r"(^|_)(layers|depths?|blocks|stages)$|^(n|num)_(\w+_)?layers?($|_)", 10_000),
    (r"(^|_)(experts|heads?)$", 100_000),
    (r"(^|_)(labels|classes)$", 1_000_000),
    (r"^(n|num)_", 10_000_000),
)
# Modules and parameters together. Real models have up to about four for each stored tensor.
SPARE_PARTS = 20_000
PARTS_PER_TENSOR = 10
MAX_COMPUTED_BYTES = 4_000_000_000  # Of the masks and position tables that a model makes for itself.


def check_config(config: Mapping[str, Any], origin: object) -> None:
    values = 0
    pending: list[tuple[str, Any, int]] = [("", config, 0)]
    while pending:
        name, value, nesting = pending.pop()
        if isinstance(value, (dict, list)):
            values += len(value)
            if values > MAX_VALUES:
                raise _over(origin, f"holds more values than the limit of {MAX_VALUES:,}")
            if nesting > MAX_NESTING:
                raise _over(origin, f"is nested deeper than the limit of {MAX_NESTING}")
            if name != "label2id":  # Its keys are labels, not settings.
                pairs = value.items() if isinstance(value, dict) else ((name, entry) for entry in value)
                pending += [(key, entry, nesting + 1) for key, entry in pairs]
        elif isinstance(value, (int, float)) and (limit := _limit(name)) is not None and value > limit:
            raise _over(origin, f"sets {name} to {value:,}, over the limit of {limit:,}")


@lru_cache(maxsize=1024)
def _limit(name: str) -> int | None:
    return next((limit for pattern, limit in LIMITS if re.search(pattern, name)), None)


def _over(origin: object, fault: str) -> ValueError:
    return ValueError(f"{origin} {fault}; correct it, or download it again")


class TooLarge(ValueError):
    """A model has far more parts than its checkpoint could fill."""


@contextmanager
def limited_building(tensors: int, origin: object) -> Iterator[None]:
    """Stops the building of such a model in this thread, whichever settings multiply to make it so."""
    limit = SPARE_PARTS + PARTS_PER_TENSOR * tensors
    thread, parts = threading.get_ident(), 0

    def count(*registered: object) -> None:
        nonlocal parts
        if threading.get_ident() != thread:
            return
        parts += 1
        if parts > limit:
            raise TooLarge(
                f"the config.json of {origin} describes more modules and parameters than the limit of {limit:,}; "
                "check that it belongs to these weights"
            )

    with (
        hooks.register_module_module_registration_hook(count),
        hooks.register_module_parameter_registration_hook(count),
    ):
        yield
