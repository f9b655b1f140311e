"""A strict stand-in for torch's block-scaled GPU products, on CPU tensors.

It refuses what ScaledBlas.cpp, GroupedBlas.cpp and the CUTLASS kernels behind them refuse or assume,
and repeats their quirks: a dropped bias, and results left unwritten. It shares no code with mxtensor.
"""

from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F

from tests.support.native_host import on_host

FP4, E4M3, E5M2, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
BY_32, BY_16, WHOLE = (getattr(F.ScalingType, name).value for name in ("BlockWise1x32", "BlockWise1x16", "TensorWise"))
PLAIN, TILED = F.SwizzleType.NO_SWIZZLE.value, F.SwizzleType.SWIZZLE_32_4_4.value


class Call(NamedTuple):
    name: str
    scale_a: torch.Tensor
    scale_b: torch.Tensor
    bias: torch.Tensor | None
    out_dtype: torch.dtype


def up(value, step):
    return -(-value // step) * step


def values_of(rows):
    assert rows.is_contiguous() and rows.data_ptr() % 16 == 0 and rows.shape[-1] % 16 == 0
    if rows.dtype != FP4:
        assert rows.dtype in (E4M3, E5M2)
        return rows.double()
    codes = rows.view(torch.uint8).long()
    return FP4_VALUES[torch.stack([codes % 16, codes // 16], -1).flatten(-2)]


def block_size(scale):
    assert scale.is_contiguous() and scale.data_ptr() % 16 == 0
    return {E8M0: 32, E4M3: 16}[scale.dtype]


class TiledScales:
    """Reads one swizzled matrix after another from a buffer."""

    def __init__(self, scale):
        self.block, self.dtype, self.unread = block_size(scale), scale.dtype, scale.view(torch.uint8).flatten()

    def apply(self, values):
        rows, blocks = len(values), values.shape[1] // self.block
        assert values.shape[1] % self.block == 0
        height, width = up(rows, 128), up(blocks, 4)
        assert len(self.unread) >= height * width, "the scales end too soon"
        r, c = torch.arange(height)[:, None], torch.arange(width)
        codes = self.unread[(r // 128 * (width // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4]
        self.unread = self.unread[height * width :]
        assert not codes[rows:].any() and not codes[:, blocks:].any(), "padding must be zero"
        return values * codes[:rows, :blocks].view(self.dtype).double().repeat_interleave(self.block, 1)


def tiled_operand(rows, scale):
    scales = TiledScales(scale)
    values = scales.apply(values_of(rows))
    assert len(scales.unread) == 0, "too many scales"
    return values


def plain_operand(rows, scale):
    values = values_of(rows)
    assert block_size(scale) == 32 and rows.shape[0] % 32 == 0 and rows.shape[1] % 32 == 0
    assert values.shape[1] % 128 == 0 and scale.numel() == values.numel() // 32
    return values * scale.view(len(rows), -1).double().repeat_interleave(32, 1)


class StandIn:
    def __init__(self, arch):
        self.arch, self.calls = arch, []

    def _scaled_mm(self, a, b, scale_a, scale_b, bias=None, out_dtype=None):
        self.calls.append(Call("_scaled_mm", scale_a, scale_b, bias, out_dtype))
        if scale_a.dtype == torch.float32:
            return self._under_floats(a, b, scale_a, scale_b, bias, out_dtype)
        assert self.arch in ("sm_100", "sm_120") and b.shape[1] % 16 == 0 and scale_a.dtype == scale_b.dtype
        pairs = [(FP4, FP4)] if scale_a.dtype == E4M3 else [(E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3)]
        assert (a.dtype, b.dtype) in pairs and out_dtype in (torch.float32, torch.bfloat16, torch.float16)
        sums = (tiled_operand(a, scale_a) @ tiled_operand(b.T, scale_b).T).float()
        if bias is not None:
            assert bias.dtype == out_dtype != torch.float32 and bias.shape == (b.shape[1],) and bias.is_contiguous()
            sums += bias
        return sums.to(out_dtype)

    def _under_floats(self, a, b, scale_a, scale_b, bias, out_dtype):
        """torch tells the kind of scaling from the scales' shapes and strides, in this order."""
        assert self.arch in ("sm_89", "sm_90", "sm_100", "sm_120", "gfx950") and a.dtype == b.dtype == E4M3
        assert b.shape[1] % 16 == 0 and scale_b.dtype == torch.float32
        assert scale_a.data_ptr() % 16 == scale_b.data_ptr() % 16 == 0
        (rows, depth), columns = a.shape, b.shape[1]
        if scale_a.numel() == scale_b.numel() == 1:
            scales = scale_a, scale_b
        elif (scale_a.shape, scale_b.shape) == ((rows, 1), (1, columns)):
            assert scale_a.is_contiguous() and scale_b.is_contiguous()
            assert out_dtype == torch.bfloat16, "ROCm and older releases have no other"
            scales = scale_a, scale_b.T
        else:
            assert self.arch == "sm_90" and depth % 128 == rows % 4 == 0
            for scale, outer in ((scale_a, rows), (scale_b.T, columns)):
                assert (scale.shape, scale.stride()) == ((outer, depth // 128), (1, outer))
            scales = scale_a.repeat_interleave(128, 1), scale_b.T.repeat_interleave(128, 1)
        sums = (values_of(a) * scales[0] @ (values_of(b.T) * scales[1]).T).float()
        if bias is not None:
            assert bias.dtype == out_dtype != torch.float32 and bias.shape == (columns,) and bias.is_contiguous()
            sums += bias
        return sums.to(out_dtype)

    def _grouped_by_row(self, a, b, scale_a, scale_b, offs, out_dtype):
        self.calls.append(Call("_scaled_grouped_mm", scale_a, scale_b, None, out_dtype))
        assert self.arch == "sm_90" and out_dtype == torch.bfloat16 and b.shape[-1] % 16 == 0
        assert a.dtype == b.dtype == E4M3 and offs.dtype == torch.int32 and offs.is_contiguous()
        assert scale_a.shape == (len(a),) and scale_b.shape == (len(offs), b.shape[-1])
        assert scale_a.is_contiguous() and scale_b.is_contiguous() and scale_b.dtype == torch.float32
        left, out = values_of(a) * scale_a[:, None], torch.full((len(a), b.shape[-1]), torch.nan, dtype=out_dtype)
        for group, (begin, end) in enumerate(pairwise([0, *offs.tolist()])):
            assert begin <= end <= len(a), "the device would assert"
            out[begin:end] = left[begin:end] @ values_of(b[group].T).T * scale_b[group]
        return out

    def _scaled_mm_v2(self, a, b, scale_a, recipe_a, swizzle_a, scale_b, recipe_b, swizzle_b, bias, out_dtype, *rest):
        (scale_a,), (scale_b,) = scale_a, scale_b
        self.calls.append(Call("_scaled_mm_v2", scale_a, scale_b, bias, out_dtype))
        assert recipe_a == recipe_b == [BY_32] and scale_a.dtype == scale_b.dtype == E8M0 and not any(rest)
        if self.arch == "gfx950":
            assert swizzle_a == swizzle_b == [PLAIN] and a.dtype == b.dtype in (FP4, E4M3) and bias is None
            assert out_dtype in (torch.bfloat16, torch.float16)
            return (plain_operand(a, scale_a) @ plain_operand(b.T, scale_b).T).to(out_dtype)
        assert self.arch == "sm_100" and swizzle_a == swizzle_b == [TILED] and a.dtype == b.dtype == FP4
        assert out_dtype == torch.bfloat16 and b.shape[1] % 16 == 0
        return (tiled_operand(a, scale_a) @ tiled_operand(b.T, scale_b).T).bfloat16()  # And no bias.

    def _scaled_grouped_mm(self, a, b, scale_a, scale_b, offs, out_dtype=None):
        if scale_a.dtype == torch.float32:
            return self._grouped_by_row(a, b, scale_a, scale_b, offs, out_dtype)
        assert a.dtype == b.dtype == E4M3 and scale_a.dtype == scale_b.dtype == E8M0
        out = self._grouped("_scaled_grouped_mm", a, b, scale_a, scale_b, offs, out_dtype)
        return out.fill_(torch.nan) if b.dim() == 3 and len(a) < len(offs) else out

    def _scaled_grouped_mm_v2(self, a, b, scale_a, recipe_a, _, scale_b, recipe_b, __, offs, bias, out_dtype, *rest):
        assert a.dtype == b.dtype == FP4 and bias is None and not any(rest)
        assert recipe_a == recipe_b and len(scale_a) == len(scale_b) == len(recipe_a)
        assert (recipe_a, scale_a[0].dtype) in (([BY_32], E8M0), ([BY_16, WHOLE], E4M3))
        factors = None
        if len(recipe_a) == 2:
            factors = scale_a[1] * scale_b[1]
            assert factors.dtype == torch.float32 and factors.shape == offs.shape
        return self._grouped("_scaled_grouped_mm_v2", a, b, scale_a[0], scale_b[0], offs, out_dtype, factors)

    def _grouped(self, name, a, b, scale_a, scale_b, offs, out_dtype, factors=None):
        self.calls.append(Call(name, scale_a, scale_b, None, out_dtype))
        assert self.arch == "sm_100" and out_dtype == torch.bfloat16 and b.shape[-1] % 16 == 0
        assert offs.dtype == torch.int32 and offs.dim() == 1 and offs.is_contiguous()
        assert scale_a.dim() == scale_b.dim() == 2 and scale_a.dtype == scale_b.dtype and len(scale_a) >= len(a)
        assert len(scale_b) == len(offs) == len(b) if b.dim() == 3 else len(scale_b) >= b.shape[1]
        left, left_scales, right_scales = values_of(a), TiledScales(scale_a), TiledScales(scale_b)
        shape = (len(a), b.shape[-1])
        out = torch.full(shape if b.dim() == 3 else (len(offs), *shape), torch.nan, dtype=torch.bfloat16)
        for group, (begin, end) in enumerate(pairwise([0, *offs.tolist()])):
            assert begin <= end <= left.shape[0 if b.dim() == 3 else 1], "the device would assert"
            factor = 1 if factors is None else factors[group]
            if b.dim() == 3:
                right = tiled_operand(b[group].T, scale_b[group])
                out[begin:end] = left_scales.apply(left[begin:end]) @ right.T * factor
            elif begin < end:
                right = right_scales.apply(values_of(b.T)[:, begin:end])
                out[group] = left_scales.apply(left[:, begin:end]) @ right.T * factor
        return out


@contextmanager
def standing_in(arch):
    """CPU tensors pass for that card's. Yields the list of calls that torch would have had."""
    stand_in = StandIn(arch)
    names = "_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"
    with (
        on_host(arch),
        mock.patch.multiple(torch, **{name: getattr(stand_in, name) for name in names}),
        mock.patch.multiple("mxtensor._compat", scaled_mm=torch._scaled_mm, scaled_grouped_mm=torch._scaled_grouped_mm),
    ):
        yield stand_in.calls
