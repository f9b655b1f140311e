// What casts.cpp exports. It is compiled apart from the products, so that two instruction sets can share it.
#pragma once

#include "api.h"

#ifndef MX_CASTS
#define MX_CASTS MX_ISA
#endif

namespace mx::MX_CASTS {

void quantize(const Cast&);
void dequantize(const Cast&);
void row_maxima(const RowMaxima&);
void dual_cast(const DualCast&);

}  // namespace mx::MX_CASTS
