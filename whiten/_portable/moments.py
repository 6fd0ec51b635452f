"""The one pass over the activation that precedes each solve."""

import torch
from torch import Tensor

from .. import _native
from .._problem import SHIFT_SAMPLES
from .blocks import Blocks
from .state import State


def forward(state: State, x: Tensor) -> Tensor:
    """The covariance (G, c, c). Stores the mean, as shift and delta, and the count."""
    problem, shift, delta = state.problem, state["shift"], state["delta"]
    state["count"].fill_(problem.samples)
    if problem.samples == 0:
        shift.zero_()
        return delta.zero_().new_zeros(problem.groups, problem.size, problem.size)
    shift.copy_(_typical_sample(problem.layout.view(x), shift.dtype).view_as(shift))
    if _native.streams(problem, state.flat, x):
        means = _native.moments(problem, x, shift).div_(problem.samples)
        delta.copy_(means[:, -1])
        return torch.addcmul(means[:, :-2], means[:, -1:].mT, means[:, -1:], value=-1).float()
    blocks = Blocks(state)
    products = blocks.spread(delta.zero_().new_zeros(problem.groups, problem.size, problem.size))
    for (block,) in blocks.of(x):
        shifted = blocks.shifted(block)
        delta += blocks.sum(shifted)
        blocks.accumulate(products, shifted, shifted, 1 / problem.samples)
    delta /= problem.samples
    return blocks.gathered(products).addcmul_(delta.unsqueeze(2), delta.unsqueeze(1), value=-1)


def backward(state: State, dy: Tensor, x: Tensor) -> Tensor:
    """Xᵀ dY, with sum(X) and sum(dY) as two more rows: (G, c + 2, c). X is x less its mean, as rounded."""
    problem, centre = state.problem, state["shift"] + state["delta"]
    if _native.streams(problem, state.flat, x, dy):
        return _native.moments(problem, x, centre, dy).float()
    blocks = Blocks(state)
    products = blocks.spread(centre.new_zeros(problem.groups, problem.size, problem.size))
    x_sum, dy_sum, pivot = (torch.zeros_like(centre) for _ in range(3))
    for number, (dy_block, x_block) in enumerate(blocks.of(dy, x)):
        centred, gradient = blocks.less(x_block, centre, "x"), blocks.readable(dy_block)
        x_sum += blocks.sum(centred)
        dy_sum += blocks.sum(gradient)
        if number == 0:
            pivot = dy_sum / (dy_block.numel() // problem.layout.channels)
        blocks.accumulate(products, centred, blocks.less(gradient, pivot, "dy"))
    # dY's mean goes in by way of sum(X), so that it comes off in `cross_moment` with the same rounding.
    products = blocks.gathered(products).addcmul_(x_sum.unsqueeze(2), pivot.unsqueeze(1))
    return torch.cat([products, x_sum.unsqueeze(1), dy_sum.unsqueeze(1)], 1)


def cross_moment(state: State, sums: Tensor, batch: Tensor | None) -> Tensor:
    """C = Xcᵀ dY from the `sums` of `backward`, given those of the whole `batch` whose mean centres Xc.

    The rounding error of the mean is the same in every sample, so it would grow with m wherever dY has a mean
    of its own. The batch's sum(X) measures it. Without one, the stored mean is taken as exact.
    """
    if batch is None:
        shift, delta = state["shift"], state["delta"]
        error = (shift - (shift + delta)) + delta
    else:
        error = batch[:, -2] / state["count"]
    return torch.addcmul(sums[:, :-2], error.unsqueeze(2), sums[:, -1:], value=-1)


def _typical_sample(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A point near the mean of x (outer, C, inner), and exactly the value of a constant channel."""
    outer, _, inner = x.shape
    index = torch.arange(SHIFT_SAMPLES, device=x.device) * (outer * inner - 1) // (SHIFT_SAMPLES - 1)
    samples = x[index // inner, :, index % inner].to(dtype)
    return samples[0] + (samples - samples[0]).mean(0)
