"""The fused paths in eager mode: a plain autograd.Function, which costs a third of a registered operator."""

from typing import Any

import torch
from torch import Tensor

from . import _dispatch, _reference
from ._problem import RUNNING, SWBN, Buffers, Gradients, Needs, Problem, Rates, state_dtype


class Whiten(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, call: tuple[Problem, Buffers, Rates]
    ) -> Tensor:
        problem, buffers, rates = call
        state = x.new_empty(problem.state.size, dtype=state_dtype(problem.settings, x.dtype))
        y = _dispatch.backend(problem.kernels).forward(problem, x, weight, bias, state, buffers, rates)
        ctx.save_for_backward(x, weight, bias, state)
        ctx.problem, ctx.eps = problem, rates.eps
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        problem, needs = ctx.problem, ctx.needs_input_grad[:3]
        x, weight, bias, state = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *differentiable_backward(problem, dy, x, weight, bias, state, needs, ctx.eps), None
        return *_dispatch.backend(problem.kernels).backward(problem, dy, x, weight, bias, state, needs), None


# Function.apply only prepares for torch.func, which never comes this way, before it calls this.
apply = super(torch.autograd.Function, Whiten).apply  # type: ignore[misc]


def differentiable_backward(
    problem: Problem,
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    state: Tensor,
    needs: Needs,
    eps: float,
) -> Gradients:
    """For `create_graph=True`: repeats the call through the reference, with the buffers that it saw."""
    settings, size = problem.settings, problem.size
    buffers = Buffers(None, None)
    if settings.solver in (RUNNING, SWBN):
        shift, s, W = (problem.state.view(state.detach(), name) for name in ("shift", "s", "W"))
        W = W[:, :size, :size]
        buffers = Buffers(shift, W) if settings.solver == RUNNING else Buffers(None, W / s.unsqueeze(2))
    # Fresh nodes: a weight that also helped to make x must not collect that path's gradient here too.
    inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in (x, weight, bias)]
    assert inputs[0] is not None
    y, _ = _reference.whiten(
        inputs[0], inputs[1], inputs[2], buffers, settings._replace(criterion=""), Rates(eps, 0.0)
    )
    wanted = [tensor for tensor, needed in zip(inputs, needs, strict=True) if needed and tensor is not None]
    found = iter(torch.autograd.grad(y, wanted, dy, create_graph=True))
    dx, dweight, dbias = (next(found) if needed else None for needed in needs)
    return dx, dweight, dbias
