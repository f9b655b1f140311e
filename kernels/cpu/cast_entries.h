// What casts.cpp and training.cpp export. They are compiled apart from the products, so that two instruction sets can
// share them.
#pragma once

#include "api.h"

#ifndef MX_CASTS
#define MX_CASTS MX_ISA
#endif

namespace mx {

// Works out `count` values of one row of `job`, from `column` on, in place of reading them.
struct RowSource {
  void (*read)(const void* job, Index row, Index column, Index count, float* to);
  const void* job;
};

}  // namespace mx

namespace mx::MX_CASTS {

void quantize(const Cast&);
void dequantize(const Cast&);
void row_maxima(const RowMaxima&);
void dual_cast(const DualCast&);
void dual_cast_from(const DualCast&, const RowSource*);
void gated_cast(const GatedCast&);
void row_hashes(const RowHashes&);

}  // namespace mx::MX_CASTS
