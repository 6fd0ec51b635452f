"""The one pass over the activation that precedes each solve."""

import torch
from torch import Tensor

from ..._core.problem import SHIFT_SAMPLES, Problem
from ..._core.stages import Call, State
from .blocks import Blocks


def forward(call: Call, state: State) -> None:
    problem, shift, delta = call.problem, state["shift"], state["delta"].zero_()
    state["count"].fill_(call.samples)
    call.cov = delta.new_zeros(problem.groups, problem.size, problem.size)
    if call.samples == 0:
        shift.zero_()
        return
    shift.copy_(_typical_sample(call.geometry.layout.view(call.x), problem.state_dtype).view_as(shift))
    blocks = Blocks(call, shift)
    products = blocks.spread(call.cov)
    for (block,) in blocks.of(call.x):
        shifted = blocks.shifted(block)
        delta += blocks.sum(shifted)
        blocks.accumulate_upper(products, shifted, 1 / call.samples)
    delta /= call.samples
    upper = blocks.gathered(products).triu_()
    call.cov = upper.add_(upper.triu(1).mT).addcmul_(delta.unsqueeze(2), delta.unsqueeze(1), value=-1)


def backward(call: Call, state: State) -> None:
    problem, shift, delta = call.problem, state["shift"], state["delta"]
    centre = shift + delta
    call.sums = centre.new_zeros(problem.form.channels * (problem.size + 2))
    C, dy_sum, x_sum = split(problem, call.sums)
    if call.samples == 0:
        return
    blocks = Blocks(call, centre)
    products = blocks.spread(C)
    for number, (dy_block, x_block) in enumerate(blocks.of(call.dy, call.x)):
        centred, gradient = blocks.shifted(x_block), blocks.readable(dy_block)
        x_sum += blocks.sum(centred)
        dy_sum += blocks.sum(gradient)
        if number == 0:
            pivot = dy_sum / (dy_block.numel() // problem.form.channels)
        blocks.accumulate(products, centred, blocks.less(gradient, pivot, "dy"))
    # From the centre as it was rounded to the mean itself. dY's own mean goes in by way of sum(Xc), so that
    # it comes off in `cross_moment` with the same rounding.
    rest = (shift - centre) + delta
    x_sum.sub_(rest, alpha=call.samples)
    torch.addcmul(blocks.gathered(products), x_sum.unsqueeze(2), pivot.unsqueeze(1), out=C)
    C.addcmul_(rest.unsqueeze(2), dy_sum.sub(pivot, alpha=call.samples).unsqueeze(1), value=-1)


def split(problem: Problem, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Xcᵀ dY, sum(dY) and sum(Xc)."""
    groups, size = problem.groups, problem.size
    C, dy_sum, x_sum = sums.split([groups * size * size, groups * size, groups * size])
    return C.view(groups, size, size), dy_sum.view(groups, size), x_sum.view(groups, size)


def cross_moment(problem: Problem, sums: Tensor, batch: Tensor | None, count: Tensor) -> Tensor:
    """C = Xcᵀ dY from its `sums`, given those of the whole `batch` whose mean centres Xc.

    The rounding error of the mean is the same in every sample, so it would grow with m wherever dY has a mean
    of its own. The batch's sum(Xc) measures it. Without one, the stored mean is taken as exact.
    """
    C, dy_sum, _ = split(problem, sums)
    if batch is None:
        return C
    error = split(problem, batch)[2] / count
    return torch.addcmul(C, error.unsqueeze(2), dy_sum.unsqueeze(1), value=-1)


def _typical_sample(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A point near the mean of x (outer, C, inner), and exactly the value of a constant channel."""
    outer, _, inner = x.shape
    index = torch.arange(SHIFT_SAMPLES, device=x.device) * (outer * inner - 1) // (SHIFT_SAMPLES - 1)
    samples = x[index // inner, :, index % inner].to(dtype)
    return samples[0] + (samples - samples[0]).mean(0)
