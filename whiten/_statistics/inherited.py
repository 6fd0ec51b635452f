"""Statistics that another layer gathered: a BatchNorm, or one that kept only an average of its matrices."""

import torch
from torch import Tensor

from .._solvers.base import Solver
from .._solvers.newton_schulz import NewtonSchulz
from . import ridge
from .running import in_float64

BATCHES = 10  # that they count as, at the least: the next batch then has the share of BatchNorm's default
SAMPLES_PER_CHANNEL = 100  # enough to need no ridge of their own


def covariance(matrix: Tensor, solver: Solver, eps: float) -> tuple[Tensor, Tensor]:
    """The covariance whose solution comes closest to a stored `matrix`, and its power."""
    matrix = in_float64(matrix)
    finite = matrix.isfinite().all((1, 2), keepdim=True)
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    _, gains, Vh = torch.linalg.svd(torch.where(finite, matrix, identity))
    gains = torch.maximum(gains, 1e-7 * gains[:, :1]).clamp_min(1e-18)
    if isinstance(solver, NewtonSchulz):
        values = _undo_steps(gains, solver) - eps
    else:
        shrinkage = getattr(solver, "shrinkage", 0.0)
        values = (gains**-2 - shrinkage) / max(1 - shrinkage, 1e-7) - eps
    cov = (Vh.mT * values.clamp_min(0).unsqueeze(1)) @ Vh
    return cov, ridge.full_power(solver, cov, eps)


def _undo_steps(gains: Tensor, solver: NewtonSchulz) -> Tensor:
    """The eigenvalues τ x with p(x) = gain √τ and Σ x = 1. Both p(x) and that sum fall, in x and in τ."""
    shares = torch.logspace(0, -9, 8192, dtype=gains.dtype, device=gains.device)
    # p(x) is the gain at the first eigenvalue of a pair with trace 1. Scaled steps ripple, hence the maximum.
    p = solver.gains(torch.stack([shares, 1 - shares], 1), 0.0, 0.0)[:, 0].cummax(0).values

    def shares_at(tau: Tensor) -> Tensor:
        wanted = gains * tau.sqrt()
        above = torch.searchsorted(p, wanted).clamp(1, len(p) - 1)
        part = ((wanted - p[above - 1]) / (p[above] - p[above - 1])).nan_to_num().clamp(0, 1)
        return torch.lerp(shares[above - 1], shares[above], part)

    low, high = gains[:, :1] ** -2, (gains**-2).sum(1, keepdim=True)  # as p ≥ 1, and x p² ≤ 1
    for _ in range(50):
        tau = (low * high).sqrt()
        too_small = shares_at(tau).sum(1, keepdim=True) > 1
        low, high = torch.where(too_small, tau, low), torch.where(too_small, high, tau)
    found = shares_at(low)
    return low * found / found.sum(1, keepdim=True)
