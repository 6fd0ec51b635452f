"""The square root of a symmetric positive semi-definite matrix and its inverse, under plain autograd."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core import checks
from .._core.precision import working_dtype
from .._solvers.newton_schulz import MAX_T, NewtonSchulz, Step
from .._solvers.schedule import SCALED, converging

# The solver, and how far below zero an eigenvalue may lie, as a share of the norm, without diverging in it.
_SINGLE = SCALED, 2e-7
_DOUBLE = converging(1e-14, 1e-14), 2e-15


def inv_sqrt(a: Tensor, T: int | None = 5) -> Tensor:
    """The inverse square root of symmetric positive semi-definite matrices (..., n, n), by products alone.

    With `T=None` it has converged for every eigenvalue above 1e-6 of the Frobenius norm (1e-14 in float64),
    and gives smaller ones a finite gain. A number takes that many of IterNorm's steps, and is not the root:
    an eigenvalue λ has converged once 2.25^T exceeds about 10 tr(a)/λ, and smaller ones get a gain of at
    most 1.5^T/√tr(a). It is differentiable to any order.
    """
    return _root(a, T, inverse=True)


def sqrt(a: Tensor, T: int | None = None) -> Tensor:
    """The square root of symmetric positive semi-definite matrices (..., n, n). `inv_sqrt` describes T.

    Its gradient is finite at repeated and zero eigenvalues too.
    """
    return _root(a, T, inverse=False)


def _root(a: Tensor, T: int | None, inverse: bool) -> Tensor:
    checks.floating("a", a)
    T = None if T is None else checks.integer("T", T, 0, MAX_T)
    if a.dim() < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"a must hold square matrices (..., n, n), got shape {tuple(a.shape)}")
    if a.numel() == 0:
        return a.clone()
    wide = a.to(working_dtype(a, torch.promote_types(a.dtype, torch.float32)))
    root = converged(wide, a.dtype, inverse) if T is None else stepped(wide, T, inverse)
    return root.to(a.dtype)


def stepped(a: Tensor, T: int, inverse: bool) -> Tensor:
    """After T plain steps on a/tr(a), as in IterNorm and in iSQRT-COV (Li et al., 2018)."""
    trace = a.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
    trace = torch.where(trace.isinf(), torch.nan, trace)  # an overflow must not pass for a result of zeros
    return _iterate(a, trace, list(NewtonSchulz(T).steps()), inverse)


def converged(a: Tensor, given: torch.dtype, inverse: bool) -> Tensor:
    """As far as the precision allows. `given` is the dtype that `a` was rounded to, and may be coarser."""
    solver, tolerated = _DOUBLE if given == torch.float64 else _SINGLE
    a, precision = 0.5 * a + 0.5 * a.mT, torch.finfo(given)
    # Any bound on the eigenvalues will do, so it needs no gradient. This one is up to √n below the trace.
    fixed = a.detach()
    largest = fixed.abs().amax((-2, -1), keepdim=True)
    largest = torch.where(largest == 0, 1, largest)
    norm = largest * torch.linalg.matrix_norm(fixed / largest, keepdim=True).clamp_min(1)
    # In float16 the gain along a null direction of a small matrix could overflow.
    scale = norm.clamp_min(0.01) if given == torch.float16 else norm

    # A singular matrix that was rounded more coarsely than the steps tolerate gets a ridge of that size.
    identity = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
    indefinite = torch.linalg.cholesky_ex(fixed / scale + tolerated * identity).info[..., None, None] != 0
    subnormal_rounding = a.shape[-1] ** 0.5 * precision.tiny * precision.eps
    ridge = indefinite * (max(precision.eps, 2e-6) * norm + subnormal_rounding)
    root = _iterate(a + ridge * identity, scale, list(solver.steps()), inverse)
    return 0.5 * (root + root.mT)


def _iterate(a: Tensor, scale: Tensor, steps: Sequence[Step], inverse: bool) -> Tensor:
    """Y → (a/scale)^½ and Z → its inverse. Each corrects the other, so rounding does not grow."""
    scale = torch.where(scale == 0, 1, scale)
    identity = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
    Y, Z = a / scale, identity
    for k, (first, third) in enumerate(steps):
        R = torch.add(first * identity, Z @ Y if k else Y, alpha=-third)
        last = k + 1 == len(steps)
        if not (last and inverse):
            Y = Y @ R
        if not last or inverse:
            Z = R @ Z if k else R
    return Z / scale.sqrt() if inverse else Y * scale.sqrt()
