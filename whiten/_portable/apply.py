"""The one pass over the activation that follows each solve."""

import torch
from torch import Tensor

from .. import _native
from .blocks import Blocks
from .state import State


def forward(state: State, x: Tensor, bias: Tensor | None) -> Tensor:
    """Y = Xc K + bias."""
    offset = (-state["delta"].unsqueeze(1) @ state["K"]).view(-1, 1)
    if bias is not None:
        offset += bias.unsqueeze(1)
    if _native.streams(state.problem, state.flat, x, offset):
        return _native.apply(state.problem, offset, x, state["shift"], state["K"])
    y, blocks = state.problem.layout.empty(x), Blocks(state)
    K = blocks.spread(state["K"])
    for x_block, y_block in blocks.of(x, y):
        with blocks.writable(y_block) as total:
            blocks.multiply(total.copy_(offset), blocks.shifted(x_block), K)
    return y


def backward(state: State, dy: Tensor, x: Tensor, dy_mean: Tensor | None, B: Tensor | None) -> Tensor:
    """dX = (dY − mean dY) Kᵀ + Xc B. B is (G, c, c), its diagonal (G, c), or absent with the mean."""
    delta = state["delta"].unsqueeze(1)
    offset = torch.zeros_like(delta) if dy_mean is None else -dy_mean @ state["K"].mT
    if B is not None:
        offset = offset - (delta @ B if B.dim() == 3 else delta * B.unsqueeze(1))
    if _native.streams(state.problem, state.flat, x, dy, offset):
        return _native.apply(state.problem, offset, x, state["shift"], B, dy, state["K"].mT)
    dx, blocks = state.problem.layout.empty(x), Blocks(state)
    dense = blocks.spread(B) if B is not None and B.dim() == 3 else None
    diagonal = B.view(-1, 1) if B is not None and B.dim() == 2 else None
    offset, transposed_K = offset.view(-1, 1), blocks.spread(state["K"].mT)
    for dy_block, x_block, dx_block in blocks.of(dy, x, dx):
        with blocks.writable(dx_block) as total:
            if diagonal is None:
                total.copy_(offset)
            else:
                blocks.shifted(x_block, out=total).mul_(diagonal).add_(offset)
            if dense is not None:
                blocks.multiply(total, blocks.shifted(x_block), dense)
            blocks.multiply(total, blocks.readable(dy_block), transposed_K)
    return dx
