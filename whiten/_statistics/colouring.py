"""The fixed matrix after the whitening of a layer that took over from a trained BatchNorm.

The layers that follow expect correlated features. The colouring C gives them back: with Σ₀ from the first
training batch, W(Σ₀) C = diag(Σ₀)^-½, which is BatchNorm. It is the identity until that batch.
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


def scale(colouring: Tensor, weight: Tensor | None) -> Tensor:
    """C Γ, a dense scale. C is copied, since DDP may write to the buffer before the backward reads it."""
    if weight is None:
        return colouring.clone()
    if weight.dim() == 1:
        return colouring.clone() * weight.view(colouring.shape[0], 1, -1)
    dtype = working_dtype(colouring, colouring.dtype)
    return (colouring.to(dtype, copy=True) @ weight.to(dtype)).to(colouring.dtype)


def start(statistics: Running, x: Tensor, axis: int, process_group: str, solver: Solver, eps: float) -> None:
    """Sets the colouring from a training batch, unless it has been set."""
    if compat.is_exporting() or x.is_meta:
        return
    if compat.is_traced():
        torch.ops.whiten.colour(*statistics, x.detach(), axis, process_group, operators.encode(solver), eps)
    elif statistics.colouring not in settled and not activity.is_capturing(x):
        with compat.outside_function_transforms():
            x = torch.func.debug_unwrap(x)
            statistics = Running._make(torch.func.debug_unwrap(tensor) for tensor in statistics)  # type: ignore[arg-type]
            if is_unset(statistics.colouring):
                _set_from_batch(statistics, x, axis, process_group, solver, eps)


def is_unset(colouring: Tensor | None) -> bool:
    if colouring is None:
        return False
    identity = torch.eye(colouring.shape[-1], dtype=colouring.dtype, device=colouring.device)
    unset = torch.equal(colouring, identity.expand_as(colouring))
    if not unset:
        settled[colouring] = True
    return unset


def _set_from_batch(
    statistics: Running, x: Tensor, axis: int, process_group: str, solver: Solver, eps: float
) -> None:
    batch = Population.of(x, axis, len(statistics.cov), dtype=solver.dtype)
    batch = batch.over_ranks(compat.process_group(process_group)) if process_group else batch
    if batch.count < 2 or not batch.is_finite():
        return
    with torch.inference_mode():
        correlation = set_from(statistics, batch, solver, eps)
        # BatchNorm kept only the variances, and evaluation must come to expect these correlations too.
        spread = running.in_float64(statistics.cov).diagonal(dim1=1, dim2=2).sqrt().unsqueeze(2)
        cov = correlation * spread * spread.mT
        samples = inherited.SAMPLES_PER_CHANNEL * cov.shape[-1]
        running.adopt(statistics, None, cov, ridge.full_power(solver, cov, eps), samples)


def set_from(statistics: Running, population: Population, solver: Solver, eps: float) -> Tensor:
    """Returns the correlation that the output will have.

    Few samples leave directions empty that later ones fill, so it is shrunk towards the identity.
    """
    assert statistics.colouring is not None
    cov, size = population.cov, population.cov.shape[-1]
    variance = cov.diagonal(dim1=1, dim2=2).clamp_min(0)
    cov = cov.lerp(torch.diag_embed(variance), max(size / (size + population.count), 1e-4))
    standardise = (variance + eps).rsqrt()
    colouring = torch.linalg.solve(solver.define_with_ridge(cov, 0.0, eps), torch.diag_embed(standardise))
    statistics.colouring.copy_(colouring.to(statistics.colouring.dtype))
    settled[statistics.colouring] = True
    correlation = cov * standardise.unsqueeze(1) * standardise.unsqueeze(2)
    correlation.diagonal(dim1=1, dim2=2).fill_(1)
    return correlation


@torch.library.custom_op(
    "whiten::colour",
    mutates_args=("checksum", "cov", "power", "samples", "colouring"),
    schema="(Tensor matrix, Tensor(a!) checksum, Tensor(b!) cov, Tensor(c!) power, Tensor(d!) samples, "
    "Tensor(e!) colouring, Tensor x, int axis, str process_group, str solver, float eps) -> ()",
)
def _colour(*arguments: object) -> None:
    *tensors, x, axis, process_group, solver, eps = arguments
    start(Running._make(tensors), x, axis, process_group, operators.decode(solver), eps)  # type: ignore[arg-type]
