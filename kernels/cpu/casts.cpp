// The casts, compiled once for each instruction set that they gain from.
#include "casts.h"

#include "cast_entries.h"
#include "dual_cast.h"

namespace mx::MX_CASTS {

void quantize(const Cast& cast) { mx::quantize(cast); }
void dequantize(const Cast& cast) { mx::dequantize(cast); }
void row_maxima(const RowMaxima& job) { mx::row_maxima(job); }
void dual_cast(const DualCast& cast) { dual_cast_from(cast, nullptr); }
void dual_cast_from(const DualCast& cast, const RowSource* source) { mx::dual_cast(cast, source); }

}  // namespace mx::MX_CASTS
