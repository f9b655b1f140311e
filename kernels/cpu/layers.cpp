// The steps of layers.h, compiled once per instruction set.
#include "attention.h"

#define MX_JOIN(isa, suffix) isa##suffix
#define MX_TABLE(isa) MX_JOIN(isa, _layers)

namespace mx {

extern const LayerKernels MX_TABLE(MX_ISA);
const LayerKernels MX_TABLE(MX_ISA) = {norm, activate, rotate, attend, add_bias, combine};

}  // namespace mx
