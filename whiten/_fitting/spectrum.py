"""Whitening a data set once, in float64, and only along the directions that hold more than rounding."""

import math
import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import checks, memory
from .._solvers.matrices import add_to_diagonal
from . import shrinkage
from .corpus import DOUBLE, Corpus
from .reading import MATRICES

METHODS = ("zca", "pca", "cholesky")


class Settings(NamedTuple):
    """The arguments of a `Whitener` that its solution depends on."""

    method: str = "zca"
    n_components: int | float | None = None
    eps: float = 0.0
    center: bool = True
    shrinkage: float | str = "auto"

    def checked(self, width: int | None) -> "Settings":
        if self.method not in METHODS:
            raise ValueError(f'method must be "zca", "pca" or "cholesky", got {self.method!r}')
        kept: Any = self.n_components
        if isinstance(kept, numbers.Real) and 0 < float(kept) < 1 and self.method != "cholesky":
            kept = float(kept)
        elif kept is not None:
            kept = checks.integer(
                'n_components, unless it is a share for "zca" or "pca",', kept, 1, width or math.inf
            )
        share = (
            "auto" if self.shrinkage == "auto" else checks.share('shrinkage, unless "auto",', self.shrinkage)
        )
        eps, center = checks.not_negative("eps", self.eps), checks.flag("center", self.center)
        return Settings(self.method, kept, eps, center, share)

    def least_samples(self) -> int:
        return (self.n_components if isinstance(self.n_components, int) else 1) + self.center

    def check_count(self, count: int) -> None:
        if count < (least := self.least_samples()):
            reason = f" for n_components={self.n_components}" if self.n_components else ""
            raise ValueError(f"a Whitener needs at least {least} samples{reason}, but got {count} sample(s)")


class Fitted(NamedTuple):
    """y = matrix (x − mean) and x = inverse y + mean, on columns."""

    matrix: Tensor  # (k, C)
    inverse: Tensor  # (C, k)
    eigenvalues: Tensor  # (C,), descending, before shrinkage; zero for a direction that is only rounding
    shrinkage: Tensor  # ()


class _Axes(NamedTuple):
    """The r principal directions that hold more than rounding."""

    values: Tensor  # (r,), descending
    directions: Tensor  # (C, r)
    rows: Tensor | None = None  # (r, C), which whiten, where directionsᵀ/√values is not exact enough to


def solve(corpus: Corpus, settings: Settings) -> Fitted:
    width, freedom = len(corpus.mean), corpus.count - settings.center
    spread, noise = _spread(corpus, settings.center, freedom), corpus.noise(settings.center)
    axes = _principal_axes(spread, noise)
    rank, kept = len(axes.values), settings.n_components or width
    if isinstance(kept, float):
        kept = int((axes.values.cumsum(0) <= kept * axes.values.sum()).sum().clamp_max(max(rank - 1, 0))) + 1
    share = settings.shrinkage
    if isinstance(share, str):
        share = shrinkage.automatic(axes.values.cpu().numpy(), width, freedom, kept)
    eigenvalues = torch.cat([axes.values, noise.new_zeros(width - rank)])
    ridge = share * eigenvalues.mean().item()

    if settings.method != "pca" or kept > rank:
        memory.check_fits(
            MATRICES * 8 * width * (kept if settings.method == "pca" else width), noise.device, width
        )
    if settings.method == "cholesky" or (ridge and kept > rank):
        cov = spread if len(spread) == width else spread.T @ spread
        cov, noise = add_to_diagonal((1 - share) * cov, ridge), noise * (not ridge)
        if settings.method == "cholesky":
            every = torch.ones_like(noise, dtype=torch.bool)
            channels = every if ridge or rank == width else _independent(cov, noise)
            matrix, inverse = _triangular(cov, channels, settings.eps)
            return Fitted(matrix[:kept], inverse[:, :kept], eigenvalues, noise.new_tensor(share))
        axes = _principal_axes(cov, noise)  # which now include those that the data does not span
        variances = axes.values + settings.eps
    else:
        variances = (1 - share) * axes.values + ridge + settings.eps

    U, root = axes.directions[:, :kept], variances[:kept].sqrt()
    rows = (
        (U / root).T if axes.rows is None else axes.rows[:kept] * (axes.values[:kept].sqrt() / root)[:, None]
    )
    if settings.method == "zca":
        return Fitted(U @ rows, U * root @ U.T, eigenvalues, noise.new_tensor(share))
    signs = U.gather(0, U.abs().argmax(0, keepdim=True)).sign()  # make the largest entry of each positive
    pair = (torch.nn.functional.pad(part * signs, (0, kept - len(root))) for part in (rows.T, U * root))
    return Fitted(next(pair).T, next(pair), eigenvalues, noise.new_tensor(share))


def _spread(corpus: Corpus, center: bool, freedom: int) -> Tensor:
    """The covariance or the second moment, (C, C), or a factor F of it = FᵀF that has fewer rows."""
    if not corpus.moments.numel():
        return (corpus.samples - center * corpus.mean).div_(freedom**0.5)
    return (
        corpus.moments * (corpus.count / freedom) if center else corpus.moments.addr(corpus.mean, corpus.mean)
    )


def _principal_axes(spread: Tensor, noise: Tensor) -> _Axes:
    is_factor = len(spread) < len(noise)
    variances = spread.square().sum(0) if is_factor else spread.diagonal()
    live = variances > noise
    values, V = _eigenpairs(spread, noise)
    resolved = int((values > 1e-8 * values[:1]).sum())
    if (
        resolved >= min(int(live.sum()), len(spread) - is_factor)
        or variances[live].min() > 1e-4 * variances.max()
    ):
        return _Axes(values, V)

    # eigh is only accurate to 1e-16 of the largest variance, which hides channels in much smaller units. So
    # whiten the standardised channels, and turn the result. Whatever the turn's error, it stays white.
    scale = torch.where(live, variances.rsqrt(), 0)
    values, V = _eigenpairs(
        spread * scale if is_factor else spread * scale * scale[:, None], noise * scale**2
    )
    U, singular, turn = _graded_svd(V * values.sqrt() * (variances * scale)[:, None])
    rows = turn @ (V / values.sqrt()).T * scale
    # The two differ only outside the span of the data, where the first is the usual one.
    return _Axes(singular.square(), U, torch.where(singular > 1e-6 * singular[:1], U / singular, rows.T).T)


def _eigenpairs(spread: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    is_factor = len(spread) < len(noise)
    values, V = torch.linalg.eigh(spread @ spread.T if is_factor else spread)
    own = len(noise) * DOUBLE * values[-1]  # the error of eigh
    values, V = values[values > own].flip(0), V[:, values > own].flip(1)
    V = spread.T @ (V / values.sqrt()) if is_factor else V
    real = values > noise @ V.square() + own
    return (values, V) if real.all() else (values[real], V[:, real])


def _graded_svd(factor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """An SVD that is accurate for small singular values too, if they are due to small rows."""
    U, singular, Vh = torch.linalg.svd(factor, full_matrices=False)
    sure = int((singular >= 1e-6 * singular[:1]).sum())
    if sure < len(singular):
        rest = factor @ Vh[sure:].T
        U[:, sure:], singular[sure:], turn = _graded_svd(rest - U[:, :sure] @ (U[:, :sure].T @ rest))
        Vh[sure:] = turn @ Vh[sure:]
    return U, singular, Vh


def _independent(cov: Tensor, noise: Tensor) -> Tensor:
    """Which channels hold more than rounding once the channels before them are regressed out."""
    W = torch.zeros_like(cov)  # its rows whiten the channels so far, and are zero for the dropped ones
    for j in range(len(cov)):
        overlap = W[:j, :j] @ cov[j, :j]
        residual = W[j, : j + 1]
        residual[:j], residual[j] = -overlap @ W[:j, :j], 1
        variance = cov[j, j] - overlap @ overlap
        residual *= torch.where(variance > residual.square() @ noise[: j + 1], variance.rsqrt(), 0)
    return W.diagonal() > 0


def _triangular(cov: Tensor, kept: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """L⁻¹ of the kept channels, and an inverse that predicts the others from those."""
    index = kept.nonzero().squeeze(1)
    block = cov[index][:, index]
    L = torch.linalg.cholesky(add_to_diagonal(block.clone(), eps))
    identity = torch.eye(len(L), dtype=L.dtype, device=L.device)
    matrix, inverse = torch.zeros_like(cov), torch.zeros_like(cov)
    matrix[index[:, None], index] = torch.linalg.solve_triangular(L, identity, upper=False)
    inverse[:, index] = cov[:, index] @ torch.cholesky_solve(L, torch.linalg.cholesky(block))
    return matrix, inverse
