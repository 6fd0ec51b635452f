// The kernels for vectors of WHITEN_LANES floats. The compiler's flags choose the instruction set.
#include "kernels.h"

#include "newton_schulz.h"
#include "sample_side.h"
#include "streaming.h"

#define WHITEN_JOIN(name, lanes) name##lanes
#define WHITEN_TABLE(lanes) WHITEN_JOIN(kKernels, lanes)

namespace whiten::cpu {

const Kernels WHITEN_TABLE(WHITEN_LANES) = {moments, apply,          iterate,
                                            tangent, sample_forward, sample_backward};

}  // namespace whiten::cpu
