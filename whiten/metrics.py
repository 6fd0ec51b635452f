"""Descriptors of a feature matrix: how correlated, collapsed or white it is.

Each function takes tensors or arrays of samples × features, works in float64 outside autograd and
returns a Python number. All of them are finite on collapsed features, and raise on non-finite ones.

The first four are those of Kalapos and Gyires-Tóth, "Whitening Consistently Improves Self-Supervised
Learning" (2024).
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ._fitting import containers

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

__all__ = [
    "anisotropy",
    "effective_rank",
    "frechet_distance",
    "mean_abs_correlation",
    "mean_std",
    "rank",
    "whiteness",
]


def mean_abs_correlation(h: Tensor | ArrayLike) -> float:
    """The mean absolute Pearson correlation between different features, from 0 to 1.

    A constant feature is correlated with nothing, so complete collapse shows in `mean_std`, not here.
    """
    centred = _centre(_as_matrix(h, min_samples=2))
    features = centred.shape[1]
    if features == 1:
        return 0.0
    centred = centred / _or_one(centred.abs().amax(dim=0))
    unit = centred / _or_one(torch.linalg.vector_norm(centred, dim=0))
    correlation = (unit.T @ unit).fill_diagonal_(0)
    return min(1.0, correlation.abs().sum().item() / (features * (features - 1)))


def mean_std(h: Tensor | ArrayLike) -> float:
    """The mean over features of the sample standard deviation (divisor n − 1)."""
    centred = _centre(_as_matrix(h, min_samples=2))
    scale = _or_one(centred.abs().amax(dim=0))
    return ((centred / scale).std(dim=0) * scale).mean().item()


def anisotropy(h: Tensor | ArrayLike) -> float:
    """σ₁² / Σσᵢ² over the singular values of the uncentred `h`: 1 on a line, and for all zeros."""
    sigma = torch.linalg.svdvals(_as_matrix(h))
    if sigma[0] == 0:
        return 1.0
    return 1 / (sigma / sigma[0]).square().sum().item()


def rank(h: Tensor | ArrayLike, *, threshold: float = 0.1) -> int:
    """The number of singular values of the uncentred `h` above `threshold`.

    The threshold is absolute, as in the paper, so compare only matrices with equally many samples.
    """
    if not threshold >= 0:
        raise ValueError(f"threshold must be at least 0, got {threshold}")
    return int((torch.linalg.svdvals(_as_matrix(h)) > threshold).sum())


def effective_rank(h: Tensor | ArrayLike) -> float:
    """exp of the entropy of σᵢ / Σσ over the singular values of the uncentred `h`; 0 for all zeros."""
    sigma = torch.linalg.svdvals(_as_matrix(h))
    if sigma[0] == 0:
        return 0.0
    return torch.special.entr(sigma / sigma.sum()).sum().exp().item()


def whiteness(h: Tensor | ArrayLike, *, tolerance: float = 0.1) -> float:
    """The share of the directions that the batch can span whose variance is within `tolerance` of 1.

    n centred samples span at most min(n − 1, features) principal directions. The variance has divisor n,
    as in the layers, so an exactly whitened batch scores 1. Apply it to one batch of a layer's output
    to choose T.
    """
    if not tolerance >= 0:
        raise ValueError(f"tolerance must be at least 0, got {tolerance}")
    centred = _centre(_as_matrix(h, min_samples=2))
    samples, features = centred.shape
    variance = torch.linalg.svdvals(centred)[: min(samples - 1, features)].square() / samples
    return ((variance - 1).abs() <= tolerance).double().mean().item()


def frechet_distance(x: Tensor | ArrayLike, y: Tensor | ArrayLike) -> float:
    """‖μ₁ − μ₂‖² + tr(Σ₁ + Σ₂ − 2 (Σ₁ Σ₂)^½) between two sets of features, with divisor n − 1, as in FID."""
    first, second = _as_matrix(x, min_samples=2), _as_matrix(y, min_samples=2)
    if first.shape[1] != second.shape[1]:
        raise ValueError(f"x has {first.shape[1]} features, but y has {second.shape[1]}")
    containers.check_labels(containers.labels_of(y), containers.labels_of(x))
    # With Σ₁ = AᵀA and Σ₂ = BᵀB, the root's eigenvalues are the singular values of A Bᵀ. So no root of a
    # rounding error is taken, and singular covariances need no offset.
    A, B = _covariance_factor(first), _covariance_factor(second).to(first.device)
    total = (A.square().sum() + B.square().sum()).item()
    spread = total - 2 * torch.linalg.svdvals(A @ B.T).sum().item()
    shift = (first.mean(0).cpu() - second.mean(0).cpu()).square().sum().item()
    return shift + (spread if spread > 1e-14 * total else 0.0)  # less than that is rounding


def _covariance_factor(matrix: Tensor) -> Tensor:
    """A, with no more rows than columns, for which AᵀA is the covariance."""
    centred = _centre(matrix).div_((len(matrix) - 1) ** 0.5)
    if len(centred) <= centred.shape[1]:
        return centred
    factor, failed = torch.linalg.cholesky_ex(centred.T @ centred, upper=True)
    return torch.linalg.qr(centred, mode="r").R if failed else factor


def _as_matrix(h: Tensor | ArrayLike, min_samples: int = 1) -> Tensor:
    matrix = containers.as_tensor(containers.unwrap(h)).detach()
    if matrix.ndim != 2:
        raise ValueError(
            f"expected a matrix of samples × features, got shape {tuple(matrix.shape)}; "
            "for feature maps pass h.movedim(1, -1).flatten(0, -2)"
        )
    if matrix.shape[0] < min_samples or matrix.shape[1] == 0:
        raise ValueError(
            f"expected at least {min_samples} sample(s) and 1 feature, got shape {tuple(matrix.shape)}"
        )
    if matrix.device.type == "mps":  # has no float64
        matrix = matrix.cpu()
    matrix = matrix.double()
    if not matrix.isfinite().all():
        raise ValueError("the features contain NaN or infinity")
    return matrix


def _centre(matrix: Tensor) -> Tensor:
    # Shifting by a sample first makes a constant feature exactly zero, rather than rounding noise.
    shifted = matrix - matrix[0]
    return shifted - shifted.mean(dim=0)


def _or_one(scale: Tensor) -> Tensor:
    return torch.where(scale > 0, scale, 1)
