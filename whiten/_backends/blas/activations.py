"""The fused activations, in place on a block of their input z."""

import torch
import torch.nn.functional as F
from torch import Tensor


def activate(z: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return F.silu(z, inplace=True)
    return z.relu_() if activation else z


def gate(z: Tensor, dy: Tensor, activation: str) -> Tensor:
    """z ← dy ⊙ act'(z)."""
    if activation == "silu":
        return torch.ops.aten.silu_backward.grad_input(dy, z, grad_input=z)
    return torch.ops.aten.threshold_backward.grad_input(dy, z, 0, grad_input=z)
