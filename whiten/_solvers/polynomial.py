"""Short polynomials that equal Newton-Schulz's P_T on small eigenvalues. csrc/cpu/polynomial.h runs them."""

import functools

import numpy as np
from numpy.typing import NDArray

from .newton_schulz import Step

MOST_POWERS = 8  # as in csrc/cpu/kernels.h
MOST_PRODUCTS = 2 * MOST_POWERS - 2

_MOST_STEPS = 8  # beyond which no polynomial reaches the spectra of real features
_VALUE_ERROR = 1.5e-7  # of p(λ), over P_T(λ)
_SLOPE_ERROR = 3e-7  # of λ p′(λ), over the same, which is what the gradient sees
_LARGEST_TERMS = (
    3  # the weights' absolute sum, over P_T(0): larger ones would cancel, and show their rounding
)
_REACHES = 2.0 ** (-np.arange(81) / 8)
# Chebyshev points of (0, 1]. Their tiny imaginary parts carry λ d/dλ through any arithmetic.
_TINY = 1e-30
_POINTS = np.sin(np.linspace(0, np.pi / 2, 129)[1:]) ** 2 * (1 + _TINY * 1j)


@functools.cache
def table(steps: tuple[Step, ...]) -> NDArray[np.float32]:
    """Row n − 1 is the `Polynomial` of n products that reaches furthest: its reach, constant and weights.

    A row stays zero where there is none, or where its matrices would not fit those that the steps save. The
    kernels keep the table's address, so the cache never lets it go.
    """
    rows = np.zeros((MOST_PRODUCTS, 2 + MOST_POWERS**2), np.float32)
    products = min(MOST_PRODUCTS, 2 * len(steps) - 2) if len(steps) <= _MOST_STEPS else 0
    for reach in _REACHES:
        while products > 0 and (fitted := _fit(steps, reach, products)) is not None:
            rows[products - 1] = reach, _gain(steps, np.zeros(1))[0], *fitted.ravel()
            products -= 1
    return rows


def _fit(steps: tuple[Step, ...], reach: float, products: int) -> NDArray[np.float64] | None:
    """The weights (j, i) of Eᵢ (E_k/reach)ʲ by least squares on values and slopes, if they fit well."""
    powers = (products + 3) // 2
    levels = products + 2 - powers
    E = (1 - np.polynomial.chebyshev.chebvander(1 - 2 * _POINTS, powers)[:, 1:]) / 2  # over the reach
    basis = np.concatenate([E * E[:, -1:] ** j for j in range(levels)], axis=1)
    gain, constant = _gain(steps, reach * _POINTS), _gain(steps, np.zeros(1))
    system = np.column_stack([basis, gain - constant]) / gain.real[:, None]
    system = np.concatenate([system.real / _VALUE_ERROR, system.imag / (_TINY * _SLOPE_ERROR)])
    if not np.isfinite(system).all():
        return None
    found = np.linalg.lstsq(system[:, :-1], system[:, -1], rcond=None)[0]
    error = np.abs(system[:, :-1] @ found - system[:, -1]).max()
    if error > 1 or np.abs(found).sum() > _LARGEST_TERMS * abs(constant[0]):
        return None
    weights = np.zeros((MOST_POWERS, MOST_POWERS))
    weights[:levels, :powers] = found.reshape(levels, powers) / reach
    return weights


def _gain(steps: tuple[Step, ...], eigenvalues: NDArray[np.inexact]) -> NDArray[np.inexact]:
    """P_T, as a function of M₀."""
    m, p = eigenvalues, np.ones_like(eigenvalues)
    for a, b in steps:
        r = a - b * m
        m, p = m * r * r, p * r
    return p
