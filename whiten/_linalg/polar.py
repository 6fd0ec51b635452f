"""The polar factor U Vᵀ = (X Xᵀ)^−½ X of a matrix X = U S Vᵀ that is no taller than it is wide."""

import math

import torch
from torch import Tensor

from .._core import checks, compat, route
from .._core.operands import Buffers, Hyperparameters
from .._core.problem import Recipe, Source
from .._solvers.newton_schulz import NewtonSchulz
from .._solvers.schedule import SCALED
from . import spectral
from .iterative import frobenius_norm, is_definite
from .roots import widened

_RESOLVED = 1e-3  # the smallest singular value, over the norm, that a float32 X Xᵀ holds
# While a few directions hold most of the norm, more steps would let their rounding turn the small ones.
_GENTLE = NewtonSchulz(6, SCALED.schedule)
_GENTLE_GAIN, _GAIN = (math.prod(a for a, _ in solver.steps()) for solver in (_GENTLE, SCALED))


def orthogonalize(a: Tensor, *, rtol: float | None = None) -> Tensor:
    """U Vᵀ for matrices U S Vᵀ of shape (..., n, k): the nearest ones with orthonormal rows or columns.

    It is differentiable, also at repeated singular values, and works in float32 or better.

    Args:
        a: the matrices.
        rtol: singular values above this share of the Frobenius norm become 1, and the others land between 0
            and 1. The default is 1e-6, or 1e-12 in float64. 1e-3 is enough for Muon, and faster.
    """
    checks.floating("a", a)
    if a.dim() < 2:
        raise ValueError(f"a must hold matrices (..., n, k), got shape {tuple(a.shape)}")
    finest = 1e-12 if a.dtype == torch.float64 else 1e-6
    rtol = finest if rtol is None else checks.share("rtol", rtol)
    if rtol < finest:
        raise ValueError(f"rtol must be at least {finest} in {a.dtype}, got {rtol}")
    if a.numel() == 0:
        return a.clone()
    tall = a.shape[-2] > a.shape[-1]
    X = widened(a.mT if tall else a)
    X = (X / frobenius_norm(X.detach())).reshape(-1, *X.shape[-2:])
    kernels_win = rtol >= _RESOLVED and X.dtype == torch.float32 and X.shape[1] <= 64
    Q = (
        _by_eigenpairs(X, rtol, a.dtype)
        if compat.host_may_look(a) and not kernels_win
        else _by_whitening(X, rtol)
    )
    return (Q.mT if tall else Q).to(a.dtype).contiguous().view(a.shape)


def _by_whitening(X: Tensor, rtol: float) -> Tensor:
    """Each matrix is a group of a Newton-Schulz layer, whose samples are the columns.

    The layer centres them. One more column, −(their sum)/(1 + √m) with m in all, makes the scatter about
    their mean X Xᵀ. The same multiple of its output gives the mean back.
    """
    groups, size, columns = X.shape
    m = columns + 1
    weight = -1 / (1 + m**0.5)
    Y = torch.cat([X, weight * X.sum(2, keepdim=True)], 2).view(1, groups * size, m)
    for solver in _passes(rtol, size):
        recipe = Recipe(solver, Source.BATCH, groups, 1)
        Y = route.whiten(recipe, Y, None, None, Buffers(), Hyperparameters(1e-20 / m, 0.0))
    Y = Y.view(groups, size, m)
    return torch.add(Y[..., :-1], Y[..., -1:], alpha=weight) * m**-0.5


def _passes(rtol: float, size: int) -> list[NewtonSchulz]:
    """Whitening again resolves what X Xᵀ could not. A pass lifts small singular values, but the norm too."""
    solvers: list[NewtonSchulz] = []
    while rtol < _RESOLVED:
        rtol *= (_GAIN if solvers else _GENTLE_GAIN) / size**0.5
        solvers.append(SCALED if solvers else _GENTLE)
    return [*solvers, SCALED]


def _by_eigenpairs(X: Tensor, rtol: float, given: torch.dtype) -> Tensor:
    gram = _gram(X)
    if not (finite := gram[:, :1, :1].isfinite()).all():  # the norm has spread a NaN over its matrix
        return torch.where(finite, _by_eigenpairs(torch.where(finite, X, 0), rtol, given), torch.nan)
    # X Xᵀ has the square of X's condition, so an ill-conditioned X needs more digits.
    margin = 1e-3 * torch.linalg.matrix_norm(gram.detach(), keepdim=True)
    precise = rtol < _RESOLVED and not is_definite(gram.detach(), -margin).all()
    if precise and X.dtype == torch.float32:
        gram = _gram(X := X.double())
    if precise and given == torch.float64:
        U, singular, _ = torch.linalg.svd(X.detach(), full_matrices=False)
        values = singular.square()
    else:
        values, U = torch.linalg.eigh(gram.detach())
    floored = values.clamp_min(rtol**2).numpy()
    return spectral.from_eigenpairs(gram, floored, floored, U, -2) @ X


def _gram(X: Tensor) -> Tensor:
    return X @ X.mT if X.requires_grad else spectral.symmetric_product(X, X)
