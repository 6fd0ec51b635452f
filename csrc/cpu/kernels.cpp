// The kernels for vectors of WHITEN_LANES floats. The compiler's flags choose the instruction set.
#include "kernels.h"

#include "pipeline.h"
#include "roots.h"

#define WHITEN_JOIN(name, lanes) name##lanes
#define WHITEN_TABLE(lanes) WHITEN_JOIN(kKernels, lanes)

namespace whiten::cpu {

const Kernels WHITEN_TABLE(WHITEN_LANES) = {forward, backward, roots};

}  // namespace whiten::cpu
