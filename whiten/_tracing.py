"""Which mode PyTorch is in."""

import torch
from torch.autograd import forward_ad


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Run for real while tracing: a traced `is_exporting()` is True under torch.compile too in torch 2.11."""
    return torch.compiler.is_exporting()


def is_traced() -> bool:
    """Whether operators are being recorded, so that a fused call has to be one."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def is_transformed() -> bool:
    """Whether a function transform or the JIT's tracer has to see every operation."""
    transforms = torch._C._are_functorch_transforms_active()
    return transforms or torch.jit.is_tracing() or forward_ad._current_level >= 0
