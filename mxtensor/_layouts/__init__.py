"""Where the bytes sit. Every arrangement here has an exact inverse.

Canonical order puts the blocked axis last. A row's codes form a little-endian bit stream, so element 2i of FP4 is the
low nibble. Block scales follow in a second tensor, one for each block of each row, which is empty where a format has
none. The other layouts move only those scales.
"""

from mxtensor._layouts.codes import block_count, divide_up, pack_codes, round_up, row_bytes, unpack_codes
from mxtensor._layouts.packed import Packed, empty_parts
from mxtensor._layouts.scales import CANONICAL, LAYOUTS, SWIZZLED, Layout, swizzle_scales, unswizzle_scales
from mxtensor._layouts.tiles import TILES

__all__ = [
    "CANONICAL",
    "LAYOUTS",
    "SWIZZLED",
    "TILES",
    "Layout",
    "Packed",
    "block_count",
    "divide_up",
    "empty_parts",
    "pack_codes",
    "round_up",
    "row_bytes",
    "swizzle_scales",
    "unpack_codes",
    "unswizzle_scales",
]
