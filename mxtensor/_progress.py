"""Progress bars on standard error."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")


def progress(items: Sequence[_Item], label: str, unit: str) -> Iterable[_Item]:
    """`items`, with a bar once they have taken two seconds, if tqdm is installed. TQDM_DISABLE=1 hides it."""
    try:
        from tqdm.auto import tqdm
    except ImportError:
        return items
    return tqdm(items, desc=label, unit=unit, delay=2, mininterval=1)
