"""What users are told when a kernel fails to compile or to launch."""

import re

from ..._core.stages import Refusal

NEWER_PTXAS = "point TRITON_PTXAS_PATH (from sm_100 on, TRITON_PTXAS_BLACKWELL_PATH) at a newer ptxas"
_REMEDIES = {
    "PTXASError|ptxas": f"Triton's own ptxas does not know this GPU: upgrade torch, or {NEWER_PTXAS}",
    r"C compiler|Python\.h|CalledProcessError.*(gcc|cc|clang)'": "Triton needs a C compiler and Python's "
    "headers at run time: install gcc and python3-dev, or set CC",
    "OutOfResources|out of resource": "this GPU has too little shared memory for the kernel: use groups of "
    "32 channels or fewer, and report the card",
    "OutOfMemoryError|cudaErrorMemoryAllocation": "free some of the GPU's memory",
}
_OTHERWISE = "run `whiten check` and report its output"


def explain(error: Exception) -> Refusal:
    """Failures with one remedy share one warning."""
    text = f"{type(error).__name__}: {error}"
    remedy = next((remedy for signs, remedy in _REMEDIES.items() if re.search(signs, text, re.S)), _OTHERWISE)
    cause = " ".join(text.split())
    cause = cause if len(cause) <= 500 else f"{cause[:250]} … {cause[-250:]}"
    reason = f"a kernel failed ({cause}); {remedy}. WHITEN_BACKEND=portable does without the kernels"
    return Refusal(reason, warning=remedy)
