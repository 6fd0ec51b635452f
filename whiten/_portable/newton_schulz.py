"""The coupled Newton-Schulz recurrence, its tangent and its divided difference. See docs/algebra.md."""

import torch
from torch import Tensor

from .. import _native
from .matrices import Scalars, add_scaled, add_symmetric, add_to_diagonal


def iterate(M: Tensor, P: Tensor, T: int, e: Scalars | None = None) -> tuple[Scalars, Tensor] | None:
    """Fills M[k] = Mₖ and P[k] = Pₖ₊₁ from M[0] = A. Both are (max(T, 1), G, n, n).

    Given e, it also returns p_T and U_T, for which P_T = p_T I + (A − eI) U_T.
    """
    if e is None and _native.takes(M, P):
        _native.iterate(M, P, T)
        return None
    ms, ps = M.unbind(), P.unbind()
    difference = None if e is None else _DividedDifference(e, ms[0], T)
    Q = torch.empty_like(ms[0])
    add_to_diagonal(torch.mul(ms[0], -0.5 if T else 0.0, out=ps[0]), 1.5 if T else 1.0)
    for k in range(T - 1):
        add_symmetric(Q, 0.0, 1.0, (ms[k], ms[k]))
        add_symmetric(torch.add(ms[k], Q, alpha=-1.5 / 2.25, out=ms[k + 1]), 2.25, 0.25, (Q, ms[k]))
        add_symmetric(ps[k + 1].copy_(ps[k]), 1.5, -0.5, (ps[k], ms[k + 1]))
        if difference is not None:
            difference.step(ms[k], Q, ms[k + 1])
    return None if difference is None else (difference.p, difference.U())


class _DividedDifference:
    """Uₖ₊₁ = rₖ Uₖ − 0.5 Eₖ, with Eₖ = Pₖ Dₖ. That is one product a step, where U and D take two."""

    def __init__(self, e: Scalars, A: Tensor, T: int) -> None:
        self._a, self._r = e, 1.5 - 0.5 * e
        self.p = self._r if T else 1.0
        self._E: Tensor | None = None  # E₀ = I
        self._total = add_to_diagonal(torch.zeros_like(A), 1 / self.p if T else 0.0)  # Σ Eₖ/pₖ₊₁

    def step(self, M: Tensor, Q: Tensor, next_M: Tensor) -> None:
        """Overwrites Q."""
        # Eₖ₊₁/Eₖ = (1.5 I − 0.5 M)(r² I + (0.25 a − 1.5) M + 0.25 Q), whose M³ is at hand in the next M.
        a, squared = self._a, self._r * self._r
        doubled = add_scaled(torch.mul(Q, 0.75 - 0.25 * a, out=Q), M, 0.75 * a - squared - 2.25).sub_(next_M)
        add_to_diagonal(doubled, 3 * squared)
        if self._E is None:
            self._E = doubled * 0.5
        else:
            self._E = add_symmetric(torch.empty_like(M), 0.0, 0.5, (self._E, doubled))
        self._a = a * squared
        self._r = 1.5 - 0.5 * self._a
        self.p = self.p * self._r
        add_scaled(self._total, self._E, 1 / self.p)

    def U(self) -> Tensor:
        return self._total.mul_(-0.5 * self.p)


def tangent(M: Tensor, P: Tensor, T: int, S: Tensor) -> Tensor:
    """Ṗ_T for Ṁ₀ = S."""
    if _native.takes(M, P, S):
        return _native.tangent(M, P, T, S)
    ms, ps = M.unbind(), P.unbind()
    dM, dP = S, S * (-0.5 if T else 0.0)
    for k in range(T - 1):
        # With F = Ṁ M: Q̇ = F + Fᵀ, and Q̇ M + Q Ṁ is the symmetric part of (2F + Fᵀ) M.
        F = torch.bmm(dM, ms[k])
        half = torch.add(dM, F, alpha=-3 / 2.25)
        half.baddbmm_(torch.add(F, F.mT, alpha=0.5), ms[k], beta=2.25 / 2, alpha=0.25)
        dM = half + half.mT
        dP = add_symmetric(dP.clone(), 1.5, -0.5, (dP, ms[k + 1]), (ps[k], dM))
    return dP
