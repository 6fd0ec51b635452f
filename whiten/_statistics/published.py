"""The published layers' average of the batches' matrices, for `functional.iter_norm`."""

import torch
from torch import Tensor

from .._core.precision import working_dtype
from .._core.stages import Call, State
from .._solvers.newton_schulz import NewtonSchulz


def average_matrix(call: Call, matrix: Tensor) -> None:
    """Blends the Wᵀ of a finished forward into `matrix`, in the groups where it is finite."""
    state = State(call)
    W = _from_samples(call, state) if call.problem.sample_side else call.problem.solver.W(state)
    finite = W.diagonal(dim1=1, dim2=2).sum(1).isfinite().view(-1, 1, 1)
    matrix.lerp_(torch.where(finite, W.mT.to(matrix.dtype), matrix), call.hyper.momentum)


def _from_samples(call: Call, state: State) -> Tensor:
    """W = (p I + Zᵀ U Z)/√τ, where Z = Xc/√(mτ), and p I + Z Zᵀ U is the polynomial at Z Zᵀ + eI."""
    solver, tau = call.problem.solver, state["tau"].view(-1, 1, 1)
    assert isinstance(solver, NewtonSchulz)
    Z = (state["K"] * tau.rsqrt() * call.samples**-0.5).to(working_dtype(tau, tau.dtype))
    identity = torch.eye(call.samples, dtype=Z.dtype, device=Z.device)
    x, p = call.hyper.eps / tau, torch.ones_like(tau)  # M and P at the eigenvalue e
    M, U, D = Z @ Z.mT + x * identity, torch.zeros_like(identity), identity  # M = x I + Z Zᵀ D
    for a, b in solver.steps():
        R, r = a * identity - b * M, a - b * x
        U, D = U @ R - b * p * D, D @ (R @ R - b * x * (R + r * identity))
        M, x, p = R @ M @ R, x * r * r, p * r
    W = Z.mT @ U @ Z
    W.diagonal(dim1=1, dim2=2).add_(p.view(-1, 1))
    return W.mul_(tau.rsqrt())
