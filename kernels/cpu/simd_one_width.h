// The wide primitives that follow from the others where both kinds of vector have one width. This file also defines them.
#pragma once

namespace mx {
namespace {

MX_INLINE WideI32 load_wide_i8(const void* from) { return load_i8(from); }
MX_INLINE WideI16 load_wide_i8_pair(const void* from) { return load_i8_pair(from); }
MX_INLINE WidePair halves_to_wide_floats(WideI16 halves) {
  const auto [low, high] = halves_to_floats(halves);
  return {low, high};
}

// `load_codes` for 2 * WIDE_LANES codes.
template <int BITS>
MX_INLINE WideI16 load_wide_codes(const Byte* from) {
  return load_codes<BITS>(from);
}

// The next `available` bytes, as far as they fit in a vector, and zeros after them. It reads no others.
MX_INLINE WideU8 load_wide_partial(const Byte* from, Index available) { return load_partial(from, available); }

}  // namespace
}  // namespace mx
