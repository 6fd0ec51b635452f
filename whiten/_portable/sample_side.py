"""IterNorm when a group has fewer samples than features: the same three steps on m × m matrices."""

import torch
from torch import Tensor

from .. import _native
from .._problem import Buffers, Gradients, Needs, Rates
from . import iter_norm, newton_schulz
from .matrices import Scalars, add_symmetric, add_to_diagonal
from .state import State, update_running


def forward(
    state: State, x: Tensor, weight: Tensor | None, bias: Tensor | None, buffers: Buffers, rates: Rates
) -> Tensor:
    m = state.problem.samples
    state["count"].fill_(m)
    if _native.takes_samples(state.flat, x, weight, bias, *buffers):
        return _native.sample_forward(state.problem, x, weight, bias, state.flat, buffers, rates)
    shift, delta, Xc = state["shift"], state["delta"], state["K"]
    samples = _by_group(state, x)
    shift.copy_(samples[:, 0, 0])
    torch.sub(samples, shift[:, None, None], out=Xc.view(samples.shape))
    Xc -= torch.mean(Xc, 1, out=delta).unsqueeze(1)

    tau = iter_norm.normalise(state, add_symmetric(state["M"][0], 0.0, 1 / m, (Xc, Xc.mT)), rates.eps)
    e = None if buffers.matrix is None else rates.eps / tau
    difference = newton_schulz.iterate(state["M"], state["P"], state.problem.settings.T, e)
    Z = Xc * tau**-0.5
    if difference is not None and buffers.matrix is not None:
        finite = state["tau"].isfinite()
        update_running(buffers.mean, shift + delta, finite, rates.momentum)
        _update_running_matrix(buffers.matrix, Z, *difference, tau**-0.5, finite, rates.momentum)
    return _as_activation(state, _scale_columns(torch.bmm(state["P"][-1], Z), weight), x, bias)


def _update_running_matrix(
    running: Tensor, Z: Tensor, p: Scalars, U: Tensor, scale: Scalars, finite: Tensor, momentum: float
) -> None:
    """Blends in W = (p I + Zᵀ U Z/m)/√τ, where Z = Xc/√τ and `scale` is 1/√τ."""
    V = torch.bmm(U.mul_(scale / Z.shape[1]), Z)
    if finite.is_cpu and finite.all() and running.dtype == Z.dtype:  # W is large, and need not exist
        add_to_diagonal(running.baddbmm_(Z.mT, V, beta=1 - momentum, alpha=momentum), momentum * p * scale)
    else:
        update_running(running, add_to_diagonal(torch.bmm(Z.mT, V), p * scale), finite, momentum)


def backward(state: State, dy: Tensor, x: Tensor, weight: Tensor | None, needs: Needs) -> Gradients:
    if _native.takes_samples(state.flat, dy, weight):
        return _native.sample_backward(state.problem, dy, weight, state.flat, needs)
    needs_dx, needs_dweight, needs_dbias = needs
    Xc = state["K"]
    gradient = _by_group(state, dy).to(Xc.dtype).flatten(1, 2)
    dy_sum = gradient.sum(1, keepdim=True)
    centred = torch.sub(gradient, dy_sum, alpha=1 / state.problem.samples)
    whitened = torch.bmm(state.W(), centred)
    dweight = (whitened * Xc).sum(1) if needs_dweight else None  # colsum(dY ⊙ W Xc), as W is symmetric
    dx = None
    if needs_dx:
        B = iter_norm.differentiate(state, torch.bmm(_scale_columns(centred, weight), Xc.mT))
        dx = _as_activation(state, _scale_columns(whitened, weight).baddbmm_(B, Xc), x)
    return dx, dweight, dy_sum if needs_dbias else None


def _scale_columns(samples: Tensor, weight: Tensor | None) -> Tensor:
    return samples if weight is None else samples.mul_(weight.view(len(samples), 1, -1))


def _by_group(state: State, activation: Tensor) -> Tensor:
    """A view (G, outer, inner, c)."""
    problem = state.problem
    return problem.layout.view(activation).unflatten(1, (problem.groups, problem.size)).permute(1, 0, 3, 2)


def _as_activation(state: State, samples: Tensor, like: Tensor, bias: Tensor | None = None) -> Tensor:
    activation = state.problem.layout.empty(like)
    target = _by_group(state, activation)
    if bias is None:
        target.copy_(samples.view(target.shape))
    else:
        torch.add(samples.view(target.shape), bias.view(len(samples), 1, 1, -1), out=target)
    return activation
