"""Finds the scales of an FP8 KV cache, from the keys and values that attention layers put into one."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from mxtensor._extras import require
from mxtensor._formats import E4M3
from mxtensor._quantization.calibration.calibrate import HEADROOM
from mxtensor._quantization.calibration.statistics import largest_input
from mxtensor._runtime.attention import cache_argument


class KeysAndValues(NamedTuple):
    """A number for each half of a layer's cache."""

    keys: float
    values: float


def caching_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The causal attention layers. Recurrent ones take a cache too, but keep their states by other methods."""
    return {name: module for name, module in model.named_modules() if _updates_a_cache(module)}


def _updates_a_cache(module: nn.Module) -> bool:
    is_numbered = any(getattr(module, name, None) is not None for name in ("layer_idx", "layer_id"))
    if not is_numbered or not getattr(module, "is_causal", True) or cache_argument(module) is None:
        return False
    return "update" in inspect.unwrap(type(module).forward).__code__.co_names


def is_latent(layer: nn.Module) -> bool:
    """Whether it caches one compressed vector and a rotated key for all heads, as DeepSeek's attention does."""
    return hasattr(layer, "kv_lora_rank")


class CacheObserver:
    """Remembers the largest key and value of each layer, over all passes. The model may be on the meta device."""

    def __init__(self, model: nn.Module) -> None:
        self.layers = caching_layers(model)
        self._largest: dict[str, KeysAndValues] = {}

    @contextmanager
    def watching(self, mask: Tensor | None = None) -> Iterator[None]:
        """Sees any layers that run meanwhile with no cache, be they a whole model's or one block's.

        `mask` is `Call.token_mask` of the batch. Without it padding counts too.
        """
        with ExitStack() as stack:
            for name, layer in self.layers.items():
                hook = partial(self._lend_cache, name, mask)
                stack.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            yield

    def _lend_cache(self, name: str, mask: Tensor | None, layer: nn.Module, args: Any, kwargs: Any) -> Any:
        """An empty cache leaves the layer's results as they are, and is given its keys after any norm and rotation."""
        cache = require("transformers", "transformers").DynamicCache(config=getattr(layer, "config", None))

        def update(keys: Tensor, values: Tensor, *unused: Any, **also_unused: Any) -> tuple[Tensor, Tensor]:
            self._notice(name, KeysAndValues(_largest(keys, mask), _largest(values, mask)))
            return keys, values

        cache.update = update
        argument = cache_argument(layer)
        position = list(inspect.signature(type(layer).forward).parameters).index(str(argument)) - 1
        if position < len(args):
            return (*args[:position], cache, *args[position + 1 :]), kwargs
        return args, kwargs | {argument: cache}

    def _notice(self, name: str, seen: KeysAndValues) -> None:
        self._largest[name] = _most([seen, self._largest.get(name, seen)])

    def state(self) -> dict[str, KeysAndValues]:
        return self._largest

    def restore(self, state: dict[str, Any]) -> None:
        self._largest = {name: KeysAndValues(*pair) for name, pair in state.items()}

    def scales(self) -> dict[str, KeysAndValues]:
        """By layer: what a server divides by before it rounds to E4M3. Layers that never ran are left out."""
        largest = {name: self._largest[name] for name in self.layers if name in self._largest}
        # A layer that reads another's cache decodes it under its own scales, so those must be the same.
        lenders = [name for name in largest if getattr(self.layers[name], "store_full_length_kv", False)]
        borrowers = [name for name, layer in self.layers.items() if getattr(layer, "is_kv_shared_layer", False)]
        if lenders and borrowers:
            largest |= dict.fromkeys(lenders + borrowers, _most(largest[name] for name in lenders))
        return {name: _scales(self.layers[name], seen) for name, seen in largest.items()}


def _largest(states: Tensor, mask: Tensor | None) -> float:
    """`states` is (sequences, heads, positions, width)."""
    rows = states.transpose(1, 2).flatten(0, 1) if states.dim() == 4 else states
    return largest_input(rows, None if mask is None else mask.flatten())


def _most(pairs: Iterable[KeysAndValues]) -> KeysAndValues:
    return KeysAndValues(*map(max, zip(*pairs, strict=True)))


def _scales(layer: nn.Module, largest: KeysAndValues) -> KeysAndValues:
    if is_latent(layer):  # Its two parts lie side by side, under the keys' scale.
        largest = KeysAndValues(max(largest), max(largest))
    return KeysAndValues(*(HEADROOM * each / E4M3.max if each else 1.0 for each in largest))
