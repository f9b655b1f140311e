"""Reads the scales of a quantized KV cache, under the names that any layout gives them."""

import math
import re
from collections.abc import Mapping
from typing import Any

from mxtensor._checkpoint.schemes.base import CacheScales, Stored

# `k_scale` and its like lie in an attention layer, or in one of its projections. Older exports have one `kv_scale`,
# or take the scale of a projection's output for that of the cache.
PARTS = re.compile(
    r"(?P<layer>.+?)(\.[qkv]+_proj)?\.(?P<role>kv|k|v|q|prob)_(?P<kind>scale|zero_point|bias)"
    r"|(?P<projected>.+)\.(?P<output>[kv])_proj\.output_scale"
)
SERVERS_CHILD = re.compile(r"(attn|attention|mixer)\.attn$")  # As `cache_module` adds it.


def read(stored: Stored) -> CacheScales | None:
    """Claims them, if the settings quantize the cache. Only FP8 ones are kept."""
    scheme = _scheme(stored.settings)
    if not scheme:
        return None
    cache: CacheScales = {}
    for name, match in [(name, match) for name in stored.unclaimed if (match := PARTS.fullmatch(name))]:
        if match["kind"] == "bias" and not name.endswith(("k_proj.k_bias", "v_proj.v_bias")):
            continue  # A model's own.
        values = stored.claim(name, name).read().float().flatten().tolist()
        if match["kind"] in ("zero_point", "bias"):
            scheme = "FP8 with offsets" if any(values) and _is_fp8(scheme) else scheme
        elif not values or not all(0 < value < math.inf for value in values):
            stored.notes.append(f"{name} is not positive and finite, so it is dropped, and servers will take 1")
        elif match["role"] == "prob":
            stored.notes.append(f"{name} is dropped, since it belongs to attention's arithmetic and not to the cache")
        else:
            roles = cache.setdefault(SERVERS_CHILD.sub(r"\1", match["layer"] or match["projected"]), {})
            roles |= dict.fromkeys(match["role"] or match["output"], values)  # `kv` is both.
    if _is_fp8(scheme):
        return cache
    stored.notes.append(f"the source's KV cache scheme is not applied or carried over, since it is not FP8 ({scheme})")
    return None


def _scheme(settings: Mapping[str, Any]) -> Any:
    if settings.get("quant_method") == "quark":
        return "FP8" if settings["export"].get("kv_cache_group") else None
    return settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo") or settings.get("kv_cache")


def _is_fp8(scheme: Any) -> bool:
    if not isinstance(scheme, dict):
        return str(scheme).lower() in ("fp8", "static")  # The second is AutoFP8's.
    is_static = not scheme.get("dynamic") and scheme.get("strategy") in (None, "tensor", "attn_head")
    return is_static and (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
