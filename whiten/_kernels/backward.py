"""The backward on an NVIDIA GPU: a few allocations and one call into csrc/, which enqueues every kernel."""

import functools
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _sync
from .._layout import Strides
from .._problem import Gradients, Needs, Problem
from . import runtime


class Plan(NamedTuple):
    """A backward, worked out down to everything but its addresses."""

    native: Any  # a `whiten._C.Plan`; its `launches()` lists (kernel, blocks, threads, shared bytes)
    scratch_size: int
    exchange: slice | None  # the part of the scratch memory that ranks add up


def plan(
    problem: Problem,
    dy_strides: Strides,
    x_strides: Strides,
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype],
    dense_affine: bool,
    needs: Needs,
    device: int,
    tile: int = 0,
) -> Plan:
    """`dtypes` are those of x, weight and bias. `tile` fixes the tiled solver's tile at 32 or 64."""
    hardware = runtime.extension(), device, runtime.multiprocessors(device)
    return _plan(*hardware, problem, dy_strides, x_strides, dtypes, dense_affine, needs, tile)


@functools.lru_cache(maxsize=1024)
def _plan(
    extension: ModuleType,
    device: int,
    multiprocessors: int,
    problem: Problem,
    dy_strides: Strides,
    x_strides: Strides,
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype],
    dense_affine: bool,
    needs: Needs,
    tile: int,
) -> Plan:
    native = extension.Plan(
        solver=problem.settings.solver,
        T=problem.settings.T,
        groups=problem.groups,
        size=problem.size,
        outer=problem.layout.outer,
        inner=problem.layout.inner,
        ld=problem.ld,
        width=problem.width,
        sample_side=problem.sample_side,
        synchronised=bool(problem.settings.process_group),
        dense_affine=dense_affine,
        needs_dx=needs[0],
        needs_dweight=needs[1],
        needs_dbias=needs[2],
        dtype=dtypes[0],
        weight_dtype=dtypes[1],
        bias_dtype=dtypes[2],
        dy_strides=dy_strides,
        x_strides=x_strides,
        dx_strides=problem.layout.dense_strides,
        state=problem.state.offsets,
        device=device,
        multiprocessors=multiprocessors,
        tile=tile,
        launching=runtime.launching(device),
    )
    start, length = native.scratch_sections().get("exchange", (0, 0))
    return Plan(native, native.scratch_size(), slice(start, start + length) if length else None)


def backward(
    problem: Problem,
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    state: Tensor,
    needs: Needs,
) -> Gradients:
    """The gradients of x, weight and bias, each in its own dtype, or None where it is not needed."""
    layout, device = problem.layout, x.get_device()
    if dy.is_neg() or not dy.data_ptr():  # autograd can leave a negation, or a tensor of zeros, unwritten
        dy = layout.empty(x).copy_(dy)
    dy, dy_strides = layout.fit(dy)
    x, x_strides = layout.fit(x)
    dx = layout.empty(x) if needs[0] else None
    dweight = torch.empty_like(weight) if needs[1] and weight is not None else None
    dbias = torch.empty_like(bias) if needs[2] and bias is not None else None

    native, scratch_size, exchange = plan(
        problem,
        dy_strides,
        x_strides,
        (x.dtype, x.dtype if weight is None else weight.dtype, x.dtype if bias is None else bias.dtype),
        weight is not None and weight.ndim == 3,
        (dx is not None, dweight is not None, dbias is not None),
        device,
    )
    scratch = state.new_empty(scratch_size)
    arguments = (
        dy.data_ptr(),
        x.data_ptr(),
        0 if weight is None else weight.data_ptr(),
        state.data_ptr(),
        scratch.data_ptr(),
        0 if dx is None else dx.data_ptr(),
        0 if dweight is None else dweight.data_ptr(),
        0 if dbias is None else dbias.data_ptr(),
        runtime.current_stream(device),
    )
    if exchange is None:
        native.run(*arguments)
    else:
        native.run_moments(*arguments)
        _sync.sum_in_place(scratch[exchange], problem.settings.process_group)
        native.run_rest(*arguments)
    return dx, dweight, dbias
