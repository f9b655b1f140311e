"""Packing and decoding."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mxtensor._formats import (
    E2M1,
    E4M3,
    NVFP4,
    SEARCH_ERROR_LIMIT,
    Element,
    Format,
    rule_addend,
    search_offsets,
    search_unit,
    top_exponent_field,
)
from mxtensor._layouts import CANONICAL, LAYOUTS, TILES, Packed, block_count, pack_codes, unpack_codes


def decode(codes: Tensor, values: tuple[float, ...]) -> Tensor:
    table = torch.tensor(values, dtype=torch.float32, device=codes.device)
    return table.index_select(0, codes.flatten().int()).view(codes.shape)


def divide(values: Tensor, divisor: float) -> Tensor:
    # On a GPU, dividing by a Python number multiplies by its rounded reciprocal.
    return values / values.new_full((), divisor)


def encode(values: Tensor, element: Element, noise: Tensor | None = None) -> Tensor:
    """The nearest code to each finite float32 value, ties to even, saturating. 24 bits of `noise` round at random."""
    magnitude = values.abs().clamp(max=element.max)
    exponent = ((magnitude.view(torch.int32) >> 23) - 127).clamp(min=element.min_exponent)
    per_step = ((127 + element.mantissa_bits - exponent) << 23).view(torch.float32)
    steps = magnitude * per_step
    whole = steps.round().int() if noise is None else ((steps * 2**24).int() + noise) >> 24
    codes = whole + ((exponent - element.min_exponent) << element.mantissa_bits)
    negative = -codes & 0xFF if element.is_integer else codes | 1 << (element.bits - 1)
    return torch.where(values.signbit(), negative, codes).to(torch.uint8)


def nearest_magnitude(magnitudes: Tensor, element: Element) -> Tensor:
    """The value of the code that `encode` gives, for float32 values from zero up."""
    magnitudes = magnitudes.clamp(max=element.max)
    # Adding a number whose last bit is worth one step does the rounding.
    binade = (magnitudes.view(torch.int32) & 0x7F800000).clamp_(min=(127 + element.min_exponent) << 23)
    pivot = binade.add_((23 - element.mantissa_bits) << 23).view(torch.float32)
    return magnitudes.add_(pivot).sub_(pivot)


def row_maxima(x: Tensor) -> Tensor:
    finite = x.float().abs().nan_to_num(nan=0.0, posinf=0.0)
    return F.pad(finite, (0, 1)).amax(-1, keepdim=True).contiguous()


def global_scale_for(maxima: Tensor, rule: str | None = None, format: Format = NVFP4) -> Tensor:
    """The float32 scale that maps each maximum to the top of the range.

    `search` needs room for larger block scales. It takes one whole binade, so that the plain rule's choice stays open.
    """
    top = format.largest / (2 if rule == "search" else 1)
    scale = divide(maxima, top).clamp(min=torch.finfo(torch.float32).tiny)
    return torch.where(maxima > 0, scale, 1.0)


def mx_scale_codes(maxima: Tensor, element: Element, rule: str, dtype: torch.dtype) -> Tensor:
    exponent = (maxima.view(torch.int32) + rule_addend(element, rule)) >> 23
    return (exponent.clamp(max=top_exponent_field(dtype)) - element.max_exponent).clamp(min=0)


def nvfp4_scale_codes(maxima: Tensor, global_scale: Tensor, rule: str, dtype: torch.dtype) -> Tensor:
    wanted = divide(maxima, E2M1.max) / global_scale
    codes = encode(wanted, E4M3).int()
    if rule == "floor":
        codes -= (decode(codes, E4M3.values) > wanted).int()
    elif rule != "even":
        codes += (decode(codes, E4M3.values) < wanted).int()
    codes = codes.clamp(max=E4M3.max_code)
    overflows = decode(codes, E4M3.values) * E2M1.max * global_scale > torch.finfo(dtype).max
    return (codes - overflows.int()).clamp(min=1)


def scale_codes(maxima: Tensor, format: Format, rule: str, global_scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    if global_scale is None:
        return mx_scale_codes(maxima, format.element, rule, dtype)
    return nvfp4_scale_codes(maxima, global_scale, rule, dtype)


def steps_of(codes: Tensor, format: Format, global_scale: Tensor | None) -> Tensor:
    """What an element of 1 decodes to under each scale code."""
    scales = decode(codes, format.scale.values)
    return scales if global_scale is None else scales * global_scale


def shifted_codes(
    codes: Tensor, offset: int | Tensor, format: Format, global_scale: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`codes + offset`, except where that is no positive scale or could decode past `dtype`'s largest value."""
    shifted = codes + offset
    if global_scale is None:
        usable = (shifted >= 0) & (shifted <= top_exponent_field(dtype) - format.element.max_exponent)
    else:
        largest = decode(shifted.clamp(0, E4M3.max_code), E4M3.values) * E2M1.max * global_scale
        usable = (shifted >= 1) & (shifted <= E4M3.max_code) & (largest <= torch.finfo(dtype).max)
    return torch.where(usable, shifted, codes)


def searched_codes(
    blocks: Tensor, start: Tensor, format: Format, global_scale: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """The scale codes near `start` with the least squared error. Ties go to `start`, and then to the lowest."""
    element, unit = format.element, search_unit(format.element)
    start_scale = decode(start, format.scale.values)[..., None]
    sizes = (blocks.abs() / steps_of(start, format, global_scale)[..., None]).clamp(max=4 * 2.0**element.max_exponent)
    wanted = (sizes * unit).int()

    def errors_under(codes: Tensor) -> Tensor:
        scale = decode(codes, format.scale.values)[..., None]
        decoded = nearest_magnitude(sizes * (start_scale / scale), element) * (scale / start_scale * unit)
        return (decoded.int() - wanted).abs().clamp(max=SEARCH_ERROR_LIMIT).square().sum(-1)

    best, least = start, errors_under(start)
    for offset in filter(None, search_offsets(format)):
        codes = shifted_codes(start, offset, format, global_scale, dtype)
        errors = errors_under(codes)
        best, least = torch.where(errors < least, codes, best), torch.minimum(errors, least)
    return best


def _blocks(values: Tensor, format: Format) -> Tensor:
    length = values.shape[-1]
    padded = F.pad(values, (0, -length % format.block)) if length % format.block else values
    return padded.unflatten(-1, (block_count(format, length), format.block))


def _tile_scales(x: Tensor, format: Format) -> Tensor:
    """The float32 scale of each block's tile, from the tile's finite values."""
    maxima = row_maxima(_blocks(x, format))[..., 0]
    if TILES.holds(format, x.shape[:-1]):
        tiles = F.pad(maxima, (0, 0, 0, -x.shape[-2] % format.block_rows))
        tiles = tiles.unflatten(-2, (tiles.shape[-2] // format.block_rows, format.block_rows)).amax(-2)
        maxima = TILES.unpack(format, tiles, x.shape[:-1], x.shape[-1])
    return global_scale_for(maxima, format=format)


def _quantize_under_floats(x: Tensor, format: Format, outer: Tensor | None) -> tuple[Tensor, Tensor]:
    """With no scale code to mark a block, a value that is not finite takes the element's own NaN."""
    if outer is None:
        scale = _tile_scales(x, format)
        steps = scale.repeat_interleave(format.block, -1)[..., : x.shape[-1]]
    else:
        scale = x.new_empty((*x.shape[:-1], 0), dtype=format.scale.storage)
        steps = outer
    codes = torch.where(x.isfinite(), encode(x.float() / steps, format.element), format.element.max_code + 1)
    return codes.contiguous(), scale.contiguous()


def pack_blocks(
    values: Tensor,
    format: Format,
    rule: str,
    global_scale: Tensor | None,
    dtype: torch.dtype,
    square: bool = False,
    noise: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Codes and scale codes for float32 values that came as `dtype`. A `square` of a matrix's blocks shares a scale."""
    blocks = _blocks(values, format)
    maxima = blocks.abs().amax(-1)
    if square:
        squares = F.pad(maxima, (0, 0, 0, -len(maxima) % format.block)).unflatten(0, (-1, format.block))
        maxima = squares.amax(1).repeat_interleave(format.block, 0)[: len(maxima)]
    finite = maxima.isfinite()
    blocks, maxima = torch.where(finite[..., None], blocks, 0.0), torch.where(finite, maxima, 0.0)
    scale = scale_codes(maxima, format, "even" if rule == "search" else rule, global_scale, dtype)
    if rule == "search":
        scale = searched_codes(blocks, scale, format, global_scale, dtype)
    codes = encode((blocks / steps_of(scale, format, global_scale)[..., None]).flatten(-2), format.element, noise)
    return pack_codes(codes, format.element.bits), torch.where(finite, scale, format.scale.nan_code).to(torch.uint8)


def quantize(
    x: Tensor, format: Format, rule: str, global_scale: Tensor | None, layout: str = CANONICAL
) -> tuple[Tensor, Tensor]:
    if not format.scale.is_coded:
        return _quantize_under_floats(x, format, global_scale)
    data, scale = pack_blocks(x.float(), format, rule, global_scale, x.dtype)
    return data.contiguous(), LAYOUTS[layout].pack(format, scale).contiguous()


def quantize_under(x: Tensor, format: Format, held: Tensor, outer: Tensor | None) -> tuple[Tensor, Tensor]:
    """Rounds under given canonical scales. A block that outgrows its elements' top binade takes the default rule's."""
    if not format.scale.is_coded:
        steps = held.repeat_interleave(format.block, -1)[..., : x.shape[-1]] if outer is None else outer
        return _quantize_under_floats(x, format, torch.where(steps > 0, steps, 1.0))[0], held
    blocks = _blocks(x.float(), format)
    maxima = blocks.abs().amax(-1)
    finite = maxima.isfinite()
    fits = maxima < steps_of(held, format, outer) * 2.0 ** (format.element.max_exponent + 1)
    fresh = scale_codes(torch.where(finite, maxima, 0.0), format, format.default_rule, outer, x.dtype)
    scale = torch.where(fits, held, fresh)
    sizes = (blocks / steps_of(scale, format, outer)[..., None]).nan_to_num_()
    codes = pack_codes(encode(sizes.flatten(-2), format.element), format.element.bits)
    return codes, torch.where(finite, scale, format.scale.nan_code).to(torch.uint8)


def dequantize(packed: Packed, dtype: torch.dtype) -> Tensor:
    format = packed.format
    values = decode(unpack_codes(packed.data, format.element.bits), format.element.values)
    if format.scale.bits:
        scales = decode(packed.scale, format.scale.values) if format.scale.is_coded else packed.scale
        values = (_blocks(values, format) * scales[..., None]).flatten(-2)
    if packed.global_scale is not None:
        values = values * packed.global_scale
    return values[..., : packed.length].to(dtype).contiguous()


def quantize_activations(x: Tensor, format: Format, static: Tensor | None = None) -> Packed:
    """Rows that share no scale with each other, unless it is a `static` outer one."""
    if format.has_outer_scale and static is None:
        static = global_scale_for(row_maxima(x), format=format)
    # As a stack of one-row matrices, whose tiles are then one row high.
    data, scale = quantize(x[:, None], format, format.default_rule, None if static is None else static[:, None])
    return Packed(data[:, 0], scale[:, 0], static, format, x.shape[-1])
