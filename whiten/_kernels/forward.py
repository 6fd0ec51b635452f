"""The forward on a GPU: finds the call's plan, allocates, and launches."""

import functools
from typing import Any

import torch
from torch import Tensor

from .. import _sync
from .._layout import Strides
from .._problem import Buffers, Problem, Rates
from . import runtime
from .launch import Batch
from .plan import RATES, TENSORS, Plan


@functools.lru_cache(maxsize=1024)
def _plan(problem: Problem, strides: Strides, device: int, dense: bool, *dtypes: torch.dtype | None) -> Plan:
    """The key holds all that Triton specialises on, but for alignment. An absent tensor has no dtype."""
    x, _, _, _, mean, *_ = dtypes
    assert x is not None
    hardware = runtime.multiprocessors(device), runtime.can_overlap(device)
    return Plan(problem, strides, x, mean is not None, dense, *hardware)


def forward(
    problem: Problem,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    state: Tensor,
    buffers: Buffers,
    rates: Rates,
) -> Tensor:
    """The output. Fills `state` and updates `buffers` in place."""
    device = x.get_device()
    x, strides = problem.layout.fit(x)
    y = problem.layout.empty(x)
    alpha_on_device = None
    if type(rates.alpha) is not float:
        alpha_on_device, rates = rates.alpha, rates._replace(alpha=0.0)
    tensors: list[Any] = [x, y, weight, bias, *buffers, alpha_on_device]
    dense = weight is not None and weight.ndim == 3
    plan = _plan(
        problem, strides, device, dense, *[None if tensor is None else tensor.dtype for tensor in tensors]
    )
    scratch = state.new_empty(plan.scratch.size)
    tensors += state, scratch

    if problem.settings.process_group:
        _run(plan.moments, problem, plan, tensors, rates, device)
        _merge_moments(problem, state, plan.scratch.view(scratch, "cov"))
    _run(plan.rest, problem, plan, tensors, rates, device)
    return y


def _run(batch: Batch, problem: Problem, plan: Plan, tensors: list[Any], rates: Rates, device: int) -> None:
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    if batch.native is not None and batch.native.run(addresses, rates, runtime.current_stream(device)):
        return
    operands: dict[str, Any] = dict(zip((*TENSORS, *RATES), (*tensors, *rates), strict=True))
    for sections, flat in ((problem.state, operands["state"]), (plan.scratch, operands["scratch"])):
        operands |= {name: sections.view(flat, name) for name in sections.shapes}
    # An address off a 16-byte boundary needs kernels of its own, and is rare enough to leave to the JIT.
    with torch.cuda.device(device):
        batch.run_through_jit(operands, device, keep=not any(address % 16 for address in addresses))


def _merge_moments(problem: Problem, state: Tensor, cov: Tensor) -> None:
    count, shift, delta = (problem.state.view(state, name) for name in ("count", "shift", "delta"))
    if problem.samples == 0:
        for moment in (count, shift, delta, cov):
            moment.zero_()
    _sync.merge_moments(problem, count, shift, delta, cov[:, : problem.size, : problem.size])
