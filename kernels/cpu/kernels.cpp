// Compiled once per instruction set, with MX_ISA naming it. Everything that the headers define has
// internal linkage, so the linker cannot put one build's instructions in another's path.
#include "cast_entries.h"
#include "outer_product.h"
#include "product.h"

#define MX_JOIN(isa, suffix) isa##suffix
#define MX_TABLE(isa) MX_JOIN(isa, _kernels)

namespace mx {

extern const Kernels MX_TABLE(MX_ISA);
const Kernels MX_TABLE(MX_ISA) = {
    ISA_NAME, MX_CASTS::quantize, MX_CASTS::dequantize, MX_CASTS::row_maxima,
    product,  products,           MX_CASTS::dual_cast,  outer_product,
    MX_CASTS::gated_cast, MX_CASTS::row_hashes,
};

}  // namespace mx
