"""The fixed matrix after the whitening of a layer that took over from a trained BatchNorm.

The layers that follow expect correlated features. The colouring C gives them back: with Σ₀ from the first
training batch, W(Σ₀) C = diag(Σ₀)^-½, which is BatchNorm. Until that batch, Σ₀ is the diagonal of
BatchNorm's running variances, so a colouring that is diagonal has not been set yet.
"""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._core import compat, operators
from .._core.precision import working_dtype
from .._solvers.base import Solver
from . import activity, inherited, ridge, running
from .population import Population
from .running import Running

settled = WeakIdKeyDictionary()  # the colourings that are known to be set, which spares the host a wait

_DEAD = 0.01  # a variance below this share of eps is that of a channel which BatchNorm leaves at its bias
_ENOUGH = 4  # samples for each channel of a group, from which a batch's covariance is taken as it is
_CAPTURED_TOO_SOON = (
    "a layer that was converted from BatchNorm learns the correlations of its input from its first training "
    "batch, which a CUDA graph cannot do; run one batch of real data before the capture"
)


def scale(colouring: Tensor, weight: Tensor | None) -> Tensor:
    """C Γ, a dense scale. C is copied, since DDP may write to the buffer before the backward reads it."""
    colouring = _copy(colouring) if compat.is_traced() and not compat.is_exporting() else colouring.clone()
    if weight is None:
        return colouring
    if weight.dim() == 1:
        return colouring * weight.view(colouring.shape[0], 1, -1)
    dtype = working_dtype(colouring, colouring.dtype)
    return (colouring.to(dtype) @ weight.to(dtype)).to(colouring.dtype)


def start_from_variances(statistics: Running, solver: Solver, eps: float) -> None:
    """Makes the diagonal covariance solve to BatchNorm's scale, as an average of the buffers will find it."""
    assert statistics.colouring is not None
    cov = running.in_float64(statistics.cov)
    variance = cov.diagonal(dim1=1, dim2=2)
    gains = solver.gains(variance, 0.0, eps)
    if gains is None:
        gains = solver.define_with_ridge(cov, 0.0, eps).diagonal(dim1=1, dim2=2)
    diagonal = torch.where(variance < _DEAD * eps, 1, (variance + eps).rsqrt() / gains)
    statistics.colouring.copy_(torch.diag_embed(diagonal).to(statistics.colouring.dtype))
    power = (variance * gains.square()).sum(1)
    running.adopt(statistics, None, cov, power, inherited.SAMPLES_PER_CHANNEL * cov.shape[-1])


def start(statistics: Running, x: Tensor, axis: int, process_group: str, solver: Solver, eps: float) -> None:
    """Sets the colouring from a training batch, unless it has been set."""
    if compat.is_exporting() or x.is_meta:
        return
    if compat.is_traced():
        torch.ops.whiten.colour(*statistics, x.detach(), axis, process_group, operators.encode(solver), eps)
    elif activity.is_capturing(x) and statistics.colouring not in settled:
        raise RuntimeError(_CAPTURED_TOO_SOON)
    else:
        _start_untraced(statistics, x, axis, process_group, solver, eps)


def _start_untraced(
    statistics: Running, x: Tensor, axis: int, process_group: str, solver: Solver, eps: float
) -> None:
    """A compiled graph has run before its capture, though perhaps on copies of the buffers."""
    if statistics.colouring not in settled and not activity.is_capturing(x):
        with compat.outside_function_transforms():
            x = torch.func.debug_unwrap(x)
            statistics = Running._make(torch.func.debug_unwrap(tensor) for tensor in statistics)  # type: ignore[arg-type]
            if is_unset(statistics.colouring):
                _set_from_batch(statistics, x, axis, process_group, solver, eps)


def is_unset(colouring: Tensor | None) -> bool:
    if colouring is None:
        return False
    unset = torch.equal(colouring, torch.diag_embed(colouring.diagonal(dim1=-2, dim2=-1)))
    if not unset:
        settled[colouring] = True
    return unset


def _set_from_batch(
    statistics: Running, x: Tensor, axis: int, process_group: str, solver: Solver, eps: float
) -> None:
    batch = Population.of(x, axis, len(statistics.cov), dtype=solver.dtype)
    batch = batch.over_ranks(compat.process_group(process_group)) if process_group else batch
    if batch.count < 2 or not batch.is_finite() or batch.cov.max() < _DEAD * eps:
        return
    with torch.inference_mode():
        correlation = set_from(statistics, batch, solver, eps)
        # BatchNorm kept only the variances, and evaluation must come to expect these correlations too.
        spread = running.in_float64(statistics.cov).diagonal(dim1=1, dim2=2).sqrt().unsqueeze(2)
        cov = correlation * spread * spread.mT
        samples = inherited.SAMPLES_PER_CHANNEL * cov.shape[-1]
        running.adopt(statistics, None, cov, ridge.full_power(solver, cov, eps), samples)


def set_from(statistics: Running, population: Population, solver: Solver, eps: float) -> Tensor:
    """Returns the correlation that the output will have."""
    assert statistics.colouring is not None
    cov = _shrunk(population, running.in_float64(statistics.cov))
    variance = cov.diagonal(dim1=1, dim2=2).clamp_min(0)
    standardise = (variance + eps).rsqrt()
    colouring = torch.linalg.solve(solver.define_with_ridge(cov, 0.0, eps), torch.diag_embed(standardise))
    # IterNorm does not scale each channel by itself, so a dead one would keep a gain of eps^-½ if it woke.
    dead = (population.cov.diagonal(dim1=1, dim2=2) < _DEAD * eps).unsqueeze(1)
    colouring = torch.where(dead, running.in_float64(statistics.colouring), colouring)
    statistics.colouring.copy_(colouring.to(statistics.colouring.dtype))
    settled[statistics.colouring] = True
    correlation = cov * standardise.unsqueeze(1) * standardise.unsqueeze(2)
    correlation.diagonal(dim1=1, dim2=2).fill_(1)
    return correlation


def _shrunk(population: Population, running_cov: Tensor) -> Tensor:
    """Few samples leave directions empty that later ones fill. The running variances stand in for those."""
    cov = population.cov
    known = running_cov.diagonal(dim1=1, dim2=2).clamp_min(1e-30)
    known = known * (cov.diagonal(dim1=1, dim2=2).sum(1) / known.sum(1)).unsqueeze(1)
    lacking = max(1 - population.count / (_ENOUGH * cov.shape[-1]), 0)
    # The least share outweighs the rounding errors of a singular covariance.
    return cov.lerp(torch.diag_embed(known), max(lacking**2, 1e-6))


@torch.library.custom_op("whiten::copy_colouring", mutates_args=())
def _copy(colouring: Tensor) -> Tensor:
    """Inductor would drop a plain `clone`, and save the buffer itself for the backward."""
    return colouring.clone()


_copy.register_fake(torch.empty_like)


@torch.library.custom_op(
    "whiten::colour",
    mutates_args=("checksum", "cov", "power", "samples", "colouring"),
    schema="(Tensor matrix, Tensor(a!) checksum, Tensor(b!) cov, Tensor(c!) power, Tensor(d!) samples, "
    "Tensor(e!) colouring, Tensor x, int axis, str process_group, str solver, float eps) -> ()",
)
def _colour(*arguments: object) -> None:
    *tensors, x, axis, process_group, solver, eps = arguments
    _start_untraced(Running._make(tensors), x, axis, process_group, operators.decode(solver), eps)  # type: ignore[arg-type]
