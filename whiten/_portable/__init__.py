"""The fast algebra for any device and dtype: through PyTorch's matrix products, or `_native` if it can."""

from types import ModuleType

from torch import Tensor

from .. import _sync
from .._precision import full_precision
from .._problem import ITER_NORM, RUNNING, SWBN, ZCA, Buffers, Gradients, Needs, Problem, Rates
from . import apply, iter_norm, moments, running, sample_side, swbn, zca
from .state import State, times_affine, update_running

# A solver's `solve` takes the covariance to W. Its `differentiate` takes dW = Xcᵀ dY Γᵀ to B.
SOLVERS: dict[str, ModuleType] = {ITER_NORM: iter_norm, SWBN: swbn, ZCA: zca}


def forward(
    problem: Problem,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    flat: Tensor,
    buffers: Buffers,
    rates: Rates,
) -> Tensor:
    """The output. Fills the `flat` state and updates `buffers` in place."""
    settings = problem.settings
    state = State(problem, flat)
    with full_precision(x.device.type):
        if problem.sample_side:
            return sample_side.forward(state, x, weight, bias, buffers, rates)
        if settings.solver == RUNNING:
            W = running.solve(state, buffers, rates)
        else:
            cov = moments.forward(state, x)
            if settings.process_group:
                _sync.merge_moments(problem, state["count"], state["shift"], state["delta"], cov)
            finite = cov.diagonal(dim1=1, dim2=2).sum(1).isfinite().view(-1, 1, 1)
            W = SOLVERS[settings.solver].solve(state, cov, finite, buffers, rates)
            update_running(buffers.mean, state["shift"] + state["delta"], finite, rates.momentum)
        state["K"].copy_(times_affine(W, weight))
        return apply.forward(state, x, bias)


def backward(
    problem: Problem,
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    flat: Tensor,
    needs: Needs,
) -> Gradients:
    """The gradients of x, weight and bias, each only if it is needed."""
    state = State(problem, flat)
    with full_precision(x.device.type):
        differentiate = sample_side.backward if problem.sample_side else _feature_side_backward
        dx, dweight, dbias = differentiate(state, dy, x, weight, needs)
    return dx, _shaped_like(dweight, weight), _shaped_like(dbias, bias)


def _feature_side_backward(
    state: State, dy: Tensor, x: Tensor, weight: Tensor | None, needs: Needs
) -> Gradients:
    settings = state.problem.settings
    needs_dx, needs_dweight, needs_dbias = needs
    fixed_statistics = settings.solver == RUNNING
    dx = dweight = dbias = None
    if fixed_statistics and needs_dx:
        dx = apply.backward(state, dy, x, None, None)
    if fixed_statistics and not (needs_dweight or needs_dbias):
        return dx, None, None

    sums = moments.backward(state, dy, x)
    batch = None if fixed_statistics or settings.process_group else sums
    if settings.process_group and needs_dx and not fixed_statistics:
        _sync.sum_in_place(batch := sums.clone(), settings.process_group)
    C = moments.cross_moment(state, sums, batch)  # of this rank: the affine gradients stay local
    if needs_dweight and weight is not None:
        dweight = state.W().mT @ C if weight.dim() == 3 else (C * state.W()).sum(1)
    if needs_dbias:
        dbias = sums[:, -1].clone()
    if needs_dx and batch is not None:
        if batch is not sums:
            C = moments.cross_moment(state, batch, batch)
        B = SOLVERS[settings.solver].differentiate(state, times_affine(C, weight, transpose=True))
        dx = apply.backward(state, dy, x, batch[:, -1:] / state["count"], B)
    return dx, dweight, dbias


def _shaped_like(gradient: Tensor | None, parameter: Tensor | None) -> Tensor | None:
    if gradient is None or parameter is None:
        return None
    return gradient.reshape(parameter.shape).to(parameter.dtype)
