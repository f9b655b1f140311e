"""What the backends that serve only some problems promise to accept, written without their own lists and limits.

They must decline everything else. To teach one of them a new case, add it here too.
"""

import torch
from packaging.version import Version

from mxtensor._backends.interface import BIAS_BY_ROW

NATIVE_FORMATS = {"mxfp4", "nvfp4", "mxfp8"}
SAME_ON_BOTH_SIDES = {("mxfp8", "mxfp8"), ("mxfp4", "mxfp4"), ("nvfp4", "nvfp4")}
SCALED_BY_ROW = {"fp8", "fp8_tensor"}
WITH_E5M2 = {("mxfp8_e5m2", "mxfp8"), ("mxfp8", "mxfp8_e5m2")}


def _is_plain(p):
    return p.operation in ("product", "outer_product") and not p.across and torch.float64 not in (p.dtype, p.out_dtype)


def _is_empty(p):
    return 0 in (p.rows, p.columns, p.depth, p.groups)


def _has_whole_steps(p, step):
    return p.depth > 0 and p.depth % step == 0


def _decodes(p):
    quantizes = p.device.arch in ("sm_80", "sm_86", "sm_87", "sm_89", "sm_90") and _has_whole_steps(p, 32)
    return p.rows <= max(16, 4 * (p.groups or 0)) and (p.a_format is None or quantizes)


def _mixes(p):
    fits = _has_whole_steps(p, 64) and p.columns % 2 == 0 and p.layout == "canonical"
    return p.device.arch == "sm_90" and fits and (p.a_format is not None or p.dtype == torch.bfloat16)


def _expands(p):
    in_e4m3 = "nvfp4" not in (p.a_format, p.format) and p.out_dtype != torch.float32
    card = p.device.arch == "sm_90" or (p.device.arch == "sm_89" and in_e4m3)
    fits = p.columns % 8 == 0 and not _is_empty(p) and (p.dtype is None or p.depth % 32 == 0)
    return card and fits and p.a_format is not None and p.layout == "canonical" and BIAS_BY_ROW not in p.options


def native(p):
    if not (p.device.capability >= 80 or p.device.arch in ("gfx942", "gfx950")):
        return False
    if p.operation == "finish":
        return True
    if not _is_plain(p) or not {p.format, p.a_format or p.format} <= NATIVE_FORMATS:
        return False
    if p.operation == "outer_product":
        return _expands(p)
    return _decodes(p) or _mixes(p) or (_expands(p) and p.rows >= 768 * (p.groups or 1))


def _vendors_grouped(p, pair):
    if p.device.capability // 10 != 10 or p.out_dtype != torch.bfloat16 or p.groups > 1024 or p.columns % 16:
        return False
    if p.operation == "outer_product":
        return pair == ("mxfp8", "mxfp8") and 0 not in (p.rows, p.columns)
    return pair in SAME_ON_BOTH_SIDES and not _is_empty(p) and p.depth % 32 == 0 and p.rows >= 8 * p.groups


def _vendors_fp8(p, pair):
    if p.operation != "product" or _is_empty(p) or p.columns % 16 or p.depth % 16:
        return False
    if p.groups is not None:
        fits = p.out_dtype == torch.bfloat16 and p.groups <= 1024 and p.rows >= 8 * p.groups
        return fits and p.device.arch == "sm_90" and set(pair) <= SCALED_BY_ROW
    if p.device.arch in ("sm_89", "sm_90") and p.out_dtype == torch.float32:
        return False
    if pair == ("fp8_block", "fp8_block"):
        is_recent = torch.version.cuda is not None and Version(torch.version.cuda) >= Version("12.9")
        return is_recent and p.device.arch == "sm_90" and p.depth % 128 == 0 and p.depth > 128
    return set(pair) <= SCALED_BY_ROW and (p.device.capability >= 89 or p.device.arch == "gfx950")


def vendor(p):
    pair = p.a_format, p.format
    if not _is_plain(p):
        return False
    if p.format in (*SCALED_BY_ROW, "fp8_block"):
        return _vendors_fp8(p, pair)
    if p.groups is not None:
        return _vendors_grouped(p, pair)
    if _is_empty(p):
        return False
    if p.device.arch == "gfx950":
        fits = p.columns % 32 == 0 and p.depth % 128 == 0 and not p.has_bias and p.out_dtype != torch.float32
        return fits and pair in SAME_ON_BOTH_SIDES - {("nvfp4", "nvfp4")}
    if p.device.capability < 100 or p.columns % 16 or p.depth % 32:
        return False
    if pair == ("mxfp4", "mxfp4"):
        return p.device.capability // 10 == 10 and not p.has_bias and p.out_dtype == torch.bfloat16
    return pair in SAME_ON_BOTH_SIDES | WITH_E5M2
